"""The top-level API: lazy imports, padded batches, input validation and compilation."""

import doctest
import re
import subprocess
import sys

import pytest
import torch
from conftest import REPOSITORY_ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import twoview
from twoview import (
    GUEF,
    HMHA,
    GUEFLoss,
    TwoviewError,
    fuse_evidence,
    gated_agreement_loss,
    generate_detections,
    two_view_indices,
)


def test_importing_the_package_loads_no_torch():
    program = (
        "import sys, twoview; twoview.two_view_indices(9, 2); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", twoview.__all__)
def test_public_name_is_on_the_api_page_and_its_docstring_examples_pass(name):
    assert f"`{name}" in (REPOSITORY_ROOT / "docs/api.md").read_text(encoding="utf-8")
    docstring = getattr(twoview, name).__doc__
    namespace = {"torch": torch} | {key: getattr(twoview, key) for key in twoview.__all__}
    examples = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


def test_readme_example_runs():
    [example] = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "README.md").read_text("utf-8"), re.S
    )
    namespace = {}
    exec(example, namespace)
    assert all(parameter.isfinite().all() for parameter in namespace["model"].parameters())


def create_padded_batch(lengths, width=16):
    """Return features whose padding is NaN, and their mask."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*mask.shape, width).masked_fill(~mask[..., None], torch.nan), mask


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.booleans(), st.integers(0, 99))
@settings(max_examples=20)
def test_padded_batch_output_matches_unbatched_output(lengths, hmha, seed):
    torch.manual_seed(seed)
    model = GUEF(16, 3, hmha=hmha).eval()
    criterion = GUEFLoss(classification_weight=1, pairs=0)
    features, mask = create_padded_batch(lengths)
    labels = torch.rand(len(lengths), 3) < 0.6
    output = model(features, mask=mask)
    losses = criterion(output, labels, training_progress=0.2)

    expected_losses = dict.fromkeys(losses, 0)
    for index, length in enumerate(lengths):
        expected = model(features[index : index + 1, :length])
        torch.testing.assert_close(output.logits[index, :length], expected.logits[0])
        torch.testing.assert_close(output.attention[index, :length], expected.attention[0])
        for name, loss in criterion(expected, labels[index : index + 1], 0.2).items():
            expected_losses[name] += loss / len(lengths)
    torch.testing.assert_close(losses, expected_losses)
    assert not output.attention[~mask].any()
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_padding_changes_neither_the_coactivity_loss_nor_the_detections():
    torch.manual_seed(0)
    model = GUEF(16, 2, max_stream_dim=4).eval()
    features, mask = create_padded_batch([20, 20, 31])
    outputs = model(features[:2], mask[:2]), model(features[:2, :20])
    padded, expected = (GUEFLoss()(output, torch.ones(2, 2), 0.5) for output in outputs)
    assert expected["coactivity"] > 0
    torch.testing.assert_close(padded, expected)
    padded, expected = (generate_detections(output, "ab", "xy") for output in outputs)
    assert padded["end"].tolist() == expected["end"].tolist() != []


def test_agreement_and_fusion_ignore_padding():
    torch.manual_seed(0)
    (first, mask), (second, _) = (create_padded_batch([3, 5], width=4) for _ in range(2))
    loss = gated_agreement_loss(9 * first, 9 * second, mask=mask)
    assert loss == pytest.approx(gated_agreement_loss(9 * first[mask], 9 * second[mask]).item())
    belief, uncertainty = fuse_evidence(first.exp(), second.exp(), mask=mask)
    assert not belief[~mask].any()
    assert (uncertainty[~mask] == 1).all()


@pytest.mark.parametrize("logit", [50.0, 88.0])
def test_fusion_is_finite_for_large_evidence(logit):
    evidence = torch.tensor([logit, 0]).exp()
    assert fuse_evidence(evidence, evidence)[0].tolist() == pytest.approx([1, 0])
    assert fuse_evidence(evidence, evidence.flip(0))[0].tolist() == pytest.approx([0.5, 0.5])


def test_guef_loss_is_finite_for_large_logits():
    torch.manual_seed(0)
    model = GUEF(16, 3)
    output = model(1e4 * torch.randn(2, 12, 16))
    sum(GUEFLoss(classification_weight=1)(output, torch.ones(2, 3), 1).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_class_masked_by_negative_infinity_is_excluded_from_the_agreement():
    first = torch.tensor([[9.0, 0, -torch.inf]], requires_grad=True)
    second = torch.tensor([[0.0, 9, -torch.inf]])
    loss = gated_agreement_loss(first, second)
    loss.backward()
    assert loss.item() == pytest.approx(
        gated_agreement_loss(first[:, :2], second[:, :2]).item(), 1e-3
    )
    assert first.grad.isfinite().all()


FEATURES = torch.ones(2, 5, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HMHA(16, heads=5), "heads=5 must divide"),
        (lambda: HMHA(16)(FEATURES, FEATURES[:, :4]), r"flow has shape \(2, 4, 16\)"),
        (lambda: GUEF(16, 3)(FEATURES.mT), r"expected \(B, T, 16\)"),
        (lambda: GUEF(16, 3)(FEATURES, torch.ones(2, 5)), "expected torch.bool"),
        (lambda: GUEF(16, 3)(FEATURES, torch.zeros(2, 5).bool()), "no valid snippet"),
        (lambda: GUEFLoss()(GUEF(16, 3)(FEATURES), torch.tensor([0, 1]), 0), "labels has shape"),
        (lambda: GUEFLoss()(GUEF(16, 3)(FEATURES), torch.ones(2, 3), 40), "training_progress=40"),
        (lambda: fuse_evidence(-FEATURES, FEATURES), "evidence1 must be finite and non-negative"),
        (lambda: fuse_evidence(FEATURES, FEATURES[..., :1]), "evidence2 has shape"),
        (lambda: fuse_evidence([1, 2], [1, 2]), "must be a torch.Tensor"),
        (lambda: gated_agreement_loss(torch.ones(4, 3), torch.ones(4, 1)), "logits2 has shape"),
        (lambda: gated_agreement_loss(FEATURES, FEATURES, temperature=0), "temperature=0"),
        (lambda: two_view_indices(10.5, 4), "total_frames=10.5"),
        (lambda: two_view_indices(10, 4, alpha=2), "alpha=2"),
    ],
)
def test_invalid_input_raises_error_with_argument_name(call, message):
    with pytest.raises(TwoviewError, match=message):
        call()


@pytest.mark.parametrize("is_masked", [False, True])
def test_components_compile_as_one_graph_in_training_mode(is_masked):
    model = GUEF(16, 3).train()
    criterion = GUEFLoss(classification_weight=1)

    def compute_loss(features, mask):
        output = model(features, mask)
        belief, _ = fuse_evidence(output.logits.exp(), output.logits.exp(), mask)
        agreement = gated_agreement_loss(output.logits, output.logits.flip(-1), mask=mask)
        return sum(criterion(output, torch.ones(2, 3), 0.5).values()) + belief.mean() + agreement

    features, mask = create_padded_batch([9, 20 if is_masked else 9])
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    compiled(features, mask if is_masked else None).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
