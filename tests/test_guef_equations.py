"""The GUEF model and losses, against reference implementations of the paper's equations."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax
from test_evidence import compute_reference_fusion

from twoview.core.devices import select_device
from twoview.features.store import Features
from twoview.localization.config import GuefConfig
from twoview.localization.guef_model import GuefLocalizer
from twoview.localization.targets import LocalizationSample
from twoview.methods.guef import GUEF, GUEFOutput
from twoview.methods.guef_loss import GUEFLoss, compute_coactivity_loss, compute_dirichlet_loss

seeds = st.integers(0, 2**16)


@given(seeds)
@settings(max_examples=10)
@torch.no_grad()
def test_hmha_matches_eq_1_to_4(seed):
    torch.manual_seed(seed)
    model = GUEF(16, 3, heads=2).eval()
    rgb, flow = 3 * torch.randn(2, 2, 11, 8)
    hmha = model.hmha
    self_attention = hmha.gate.attention
    mha = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    mha.in_proj_weight = self_attention.qkv.weight
    mha.in_proj_bias = self_attention.qkv.bias
    mha.out_proj.load_state_dict(self_attention.proj.state_dict())

    gate = (mha(rgb, rgb, rgb)[0] * mha(flow, flow, flow)[0]).sigmoid()
    filtered = [rgb * gate, flow * gate]
    attention = sum(f(x)[..., 0].sigmoid() for f, x in zip(hmha.filters, filtered, strict=True)) / 2
    output = model(torch.cat([rgb, flow], -1))
    torch.testing.assert_close(output.attention, attention)
    torch.testing.assert_close(output.logits, model.classify(model.embed(torch.cat(filtered, -1))))


def compute_reference_losses(logits, stream_attention, label_vector, training_progress, amplitude):
    """Return one video's unweighted loss terms, and its attention-suppressed logits."""
    attention = stream_attention.mean(1)
    length = len(logits)
    evidence = np.exp(logits[:, :-1].clip(-10, 10))
    top_indices = np.argsort(-attention)[: length // 9]

    def compute_cross_entropy(pooled, background):
        target = np.append(label_vector, background)
        return -target @ log_softmax(pooled) / target.sum()

    uncertainty = [
        compute_reference_fusion(e, a * e)[-1] for e, a in zip(evidence, attention, strict=True)
    ]
    guide = 0
    for rank, t in enumerate(sorted(range(length), key=lambda t: -uncertainty[t]), 1):
        weight = amplitude * math.tanh((2 * training_progress - 1) * (2 * rank / length - 1)) + 1
        guide += weight * abs(1 - attention[t] - softmax(logits[t])[-1]) / length

    alpha = evidence[top_indices].mean(0) + 1
    class_weights = label_vector / alpha / (label_vector / alpha).sum()
    certainty = 1 - len(label_vector) / alpha.sum()
    min_logits = logits.min(1, keepdims=True)
    suppressed_logits = attention[:, None] * (logits - min_logits) + min_logits
    return {
        "classification": compute_cross_entropy(logits[top_indices].mean(0), 0),
        "guide": guide,
        "evidential": certainty * class_weights @ np.log(alpha.sum() / alpha),
        "raw_mil": compute_cross_entropy(np.sort(logits, 0)[-(length // 7) :].mean(0), 1),
        "suppressed_mil": compute_cross_entropy(
            np.sort(suppressed_logits, 0)[-(length // 7) :].mean(0), 0
        ),
        "mutual": np.mean((stream_attention[:, 0] - stream_attention[:, 1]) ** 2),
        "sparsity": attention.mean(),
    }, suppressed_logits


@given(seeds, st.integers(9, 40), st.floats(0, 1), st.sampled_from([1, 6]))
@settings(max_examples=25)
def test_guef_loss_matches_eq_10_to_16_and_the_auxiliary_terms(
    seed, length, training_progress, scale
):
    rng = np.random.default_rng(seed)
    logits = scale * rng.normal(size=(2, length, 4))
    stream_attention = expit(2 * rng.normal(size=(2, length, 2)))
    label_array = np.array([[1.0, 0, 1], [1, 0, 0]])
    embedding = torch.tensor(rng.normal(size=(2, length, 5)))
    weights = {"classification": 0.3, "guide": 0.8, "evidential": 1.7, "sparsity": 0.8}
    criterion = GUEFLoss(classification_weight=0.3, evidence_weight=1.7, pairs=1)
    output = GUEFOutput(torch.tensor(logits), torch.tensor(stream_attention), embedding)
    labels = torch.tensor(label_array)
    actual = {
        name: term.item() for name, term in criterion(output, labels, training_progress).items()
    }

    videos = zip(logits, stream_attention, label_array, strict=True)
    video_losses, suppressed_logits = zip(
        *(compute_reference_losses(*video, training_progress, 0.7) for video in videos), strict=True
    )
    expected = {
        k: weights.get(k, 1) * np.mean([losses[k] for losses in video_losses])
        for k in video_losses[0]
    }
    expected["coactivity"] = compute_coactivity_loss(
        embedding, torch.tensor(np.array(suppressed_logits)).float(), labels
    ).item()
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_dirichlet_loss_detaches_the_video_uncertainty_in_eq_15():
    evidence = torch.tensor([[6.0, 0.0]], requires_grad=True)
    compute_dirichlet_loss(evidence, torch.tensor([[1.0, 0]])).backward()
    assert evidence.grad[0].tolist() == pytest.approx([0.75 * (1 / 8 - 1 / 7), 0.75 / 8], abs=1e-6)


def test_training_progress_of_eq_13_counts_steps_from_one(monkeypatch):
    progress_values = []
    monkeypatch.setattr(
        GUEFLoss,
        "forward",
        lambda *_, training_progress: progress_values.append(training_progress) or {},
    )
    samples = [LocalizationSample(Features("", np.ones((9, 4))), np.array([True]))]
    model = GuefLocalizer(GuefConfig(steps=4, snippets=9), {"width": 4}, 1)
    [stage] = model.create_stages(samples, select_device("cpu"))
    for step in range(4):
        stage.compute_losses(step / 4, np.random.default_rng(0))
    assert progress_values == [0.25, 0.5, 0.75, 1]
