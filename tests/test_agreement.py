"""Two-view sampling and the gated agreement loss, against reference implementations."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from twoview.backbones.build import build_backbone
from twoview.evaluation.classification import fuse_view_probabilities
from twoview.methods.agreement import gated_agreement_loss
from twoview.methods.gates import LearnedGate, compute_entropy_gate, compute_evidential_gate
from twoview.methods.sampling import (
    compute_overlap_ratio,
    sample_clip_indices,
    sample_view_indices,
    two_view_indices,
)
from twoview.recognition.config import FineTuningConfig
from twoview.recognition.objective import MultiViewObjective, backpropagate_views
from twoview.recognition.training_loop import backpropagate_shard, create_objective
from twoview.training.distributed import initialize_distributed

seeds = st.integers(0, 2**16)


@given(st.integers(1, 10**6) | st.integers(1, 40), st.integers(2, 64), st.integers(0, 100))
def test_two_view_indices_match_the_equations_in_exact_arithmetic(
    total_frames, num_frames, percent
):
    center = total_frames // 2
    extension = round(Fraction(percent, 100) * center)
    view_ranges = [
        range(min(total_frames - 1, center + extension) + 1),
        range(max(0, center - extension), total_frames),
    ]
    expected = [
        [
            round(view_range[0] + Fraction(i, num_frames - 1) * (view_range[-1] - view_range[0]))
            for i in range(num_frames)
        ]
        for view_range in view_ranges
    ]
    assert two_view_indices(total_frames, num_frames, percent / 100).tolist() == expected
    if total_frames < 1000:
        overlap_count = len(set(view_ranges[0]) & set(view_ranges[1]))
        assert compute_overlap_ratio(total_frames, percent / 100) == overlap_count / min(
            map(len, view_ranges)
        )


@given(st.integers(1, 500), st.integers(1, 32), st.integers(1, 9), seeds)
def test_sampled_indices_are_sorted_and_within_the_video(total_frames, num_frames, stride, seed):
    views = sample_view_indices(total_frames, num_frames, views=stride + 1)
    assert views[[0, -1]].tolist() == two_view_indices(total_frames, num_frames).tolist()
    for clip in [
        *views,
        sample_clip_indices(total_frames, num_frames, stride, np.random.default_rng(seed)),
    ]:
        assert len(clip) == num_frames
        assert clip[0] >= 0
        assert clip[-1] < total_frames
        assert (np.diff(clip) >= 0).all()


@given(seeds, st.integers(2, 12), st.floats(0.1, 12), st.floats(0.5, 4), st.floats(0, 1))
def test_agreement_loss_matches_scipy(seed, class_count, scale, temperature, threshold):
    rng = np.random.default_rng(seed)
    logits = scale * rng.normal(size=(2, 6, class_count))
    overlap = rng.random(6) < 0.8
    expected = 0
    for logits1, logits2, has_overlap in zip(*logits, overlap, strict=True):
        entropy = stats.entropy(special.softmax(logits1)) + stats.entropy(special.softmax(logits2))
        gate = 1 - entropy / (2 * math.log(class_count))
        p = special.softmax(logits1 / temperature)
        q = special.softmax(logits2 / temperature)
        if has_overlap and gate >= threshold:
            expected += gate * (stats.entropy(p, q) + stats.entropy(q, p)) / 2 / 6
    loss = gated_agreement_loss(
        *torch.from_numpy(logits), temperature, threshold, overlap=torch.from_numpy(overlap)
    )
    assert loss.item() == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("gate", [compute_entropy_gate, compute_evidential_gate, LearnedGate()])
@pytest.mark.parametrize("scale", [8, 1e4])
def test_agreement_loss_detaches_second_view_and_gate(gate, scale):
    torch.manual_seed(0)
    logits1, logits2 = ((scale * torch.randn(16, 5)).bfloat16().requires_grad_() for _ in range(2))
    gated_agreement_loss(logits1, logits2, gate=gate).backward()
    assert logits1.grad.any()
    assert logits1.grad.isfinite().all()
    assert logits2.grad is None
    assert all(p.grad is None for p in getattr(gate, "parameters", list)())


@pytest.mark.parametrize("view_count", [1, 2, 4])
def test_backpropagate_views_matches_the_gradient_of_a_joint_pass(view_count):
    torch.manual_seed(0)
    model = build_backbone("timesformer-pico", 3, 4).double()
    model.head.weight.data *= 30
    views = torch.randn(view_count, 6, 3, 4, 16, 16).double()
    labels = torch.randint(3, (6,))
    loss_statistics = backpropagate_views(MultiViewObjective(model, beta=0.5), views, labels)

    logits = model(views.flatten(0, 1)).unflatten(0, (view_count, 6))
    pair_losses = [
        gated_agreement_loss(logits[a], logits[b]) for b in range(view_count) for a in range(b)
    ]
    agreement = torch.stack(pair_losses).mean() if pair_losses else 0
    assert view_count == 1 or agreement > 1e-3
    loss = F.cross_entropy(logits.flatten(0, 1), labels.repeat(view_count)) + 0.5 * agreement
    expected_gradients = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected_gradients))
    torch.testing.assert_close(loss_statistics[0] + 0.5 * loss_statistics[3], loss)


@pytest.mark.parametrize(("method", "beta"), [("gag", 0.05), ("nag", 0)])
def test_training_loop_minimizes_eq_15_with_the_published_constants(method, beta):
    """The first video has one frame, so its views cannot overlap."""
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 3)
    views = 9 * torch.randn(2, 8, 6)
    config = FineTuningConfig(method=method)
    samples = [
        SimpleNamespace(label=n % 3, info=SimpleNamespace(frames=1 + 9 * n)) for n in range(8)
    ]
    objective = create_objective(model, config, initialize_distributed("cpu", "fp32"))
    backpropagate_shard(objective, views, samples, 1 / 8, config)

    logits1, logits2 = model(views)
    labels = torch.arange(8) % 3
    agreement = gated_agreement_loss(logits1, logits2, 2, 0.6, overlap=torch.arange(8) > 0)
    loss = (
        F.cross_entropy(logits1, labels) + F.cross_entropy(logits2, labels)
    ) / 2 + beta * agreement
    torch.testing.assert_close(model.weight.grad, torch.autograd.grad(loss, model.weight)[0])


def test_view_fusion_averages_the_probabilities():
    logits = 3 * torch.randn(4, 2, 5, dtype=torch.double)
    torch.testing.assert_close(fuse_view_probabilities(logits), logits.softmax(-1).mean(1))
