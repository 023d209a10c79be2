"""Evidence fusion and the co-activity loss, against reference implementations."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twoview.methods.evidence import fuse_evidence
from twoview.methods.guef_loss import compute_coactivity_loss

evidence_values = st.just(0.0) | st.floats(-10, 10).map(np.exp)
evidence_pairs = st.integers(1, 6).flatmap(
    lambda n: st.tuples(*[st.lists(evidence_values, min_size=n, max_size=n)] * 2)
)


def compute_reference_fusion(evidence1, evidence2):
    """Return eq. 6 and 8 in exact arithmetic. The last mass is the frame of discernment's."""

    def compute_masses(evidence):
        strength = sum(Fraction(e) + 1 for e in evidence)
        return [Fraction(e) / strength for e in evidence], len(evidence) / strength

    m1, u1 = compute_masses(evidence1)
    m2, u2 = compute_masses(evidence2)
    conflict = sum(m1[a] * m2[c] for a, c in itertools.permutations(range(len(m1)), 2))
    joint = [a * b + a * u2 + u1 * b for a, b in zip(m1, m2, strict=True)] + [u1 * u2]
    return [float(mass / (1 - conflict)) for mass in joint]


def compute_fused_masses(evidence1, evidence2):
    belief, uncertainty = fuse_evidence(*torch.tensor([evidence1, evidence2], dtype=torch.float32))
    return [*belief.tolist(), uncertainty.item()]


@given(evidence_pairs)
def test_fuse_evidence_matches_dempsters_rule(pair):
    assert compute_fused_masses(*pair) == pytest.approx(compute_reference_fusion(*pair), rel=1e-5)
    assert sum(compute_fused_masses(*pair)) == pytest.approx(1)
    assert compute_fused_masses(*pair) == compute_fused_masses(*pair[::-1])


@given(evidence_pairs)
def test_fuse_evidence_has_the_vacuous_mass_as_identity(pair):
    evidence = np.array(pair[0])
    expected = np.append(evidence, len(evidence)) / (evidence + 1).sum()
    assert compute_fused_masses(pair[0], [0] * len(evidence)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_fuse_evidence_does_not_overflow_at_maximum_evidence(dtype):
    evidence = torch.full((3, 200), 10.0, dtype=dtype).exp()
    belief, uncertainty = fuse_evidence(evidence, evidence)
    assert torch.allclose(belief.sum(-1), torch.ones(3))
    assert (uncertainty > 0).all()


@given(st.integers(0, 1000))
def test_coactivity_loss_matches_a_loop_over_pairs_and_classes(seed):
    torch.manual_seed(seed)
    embedding = torch.randn(4, 7, 5)
    logits = torch.randn(4, 7, 4)
    labels = (torch.rand(4, 3) < 0.6).float()

    def pool_action_and_background(video, label):
        attention = logits[video, :, label].softmax(0)
        return attention @ embedding[video], (1 - attention) @ embedding[video] / 6

    def compute_cosine_distance(a, b):
        return 1 - (a @ b / a.norm() / b.norm()).item()

    hinges = []
    for video, label in itertools.product((0, 2), range(3)):
        if labels[video, label] and labels[video + 1, label]:
            action1, background1 = pool_action_and_background(video, label)
            action2, background2 = pool_action_and_background(video + 1, label)
            hinges += [
                max(0, compute_cosine_distance(action1, action2) - negative_distance + 0.5)
                for negative_distance in (
                    compute_cosine_distance(action1, background2),
                    compute_cosine_distance(action2, background1),
                )
            ]
    expected = np.mean(hinges or [0])
    assert compute_coactivity_loss(embedding, logits, labels).item() == pytest.approx(
        expected, abs=1e-5
    )
