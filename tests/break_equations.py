"""Mutation test: alter each equation in a copy of the package, and check that a test fails.

python tests/break_equations.py
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch  # noqa: F401 (imported once, for every fork)

REPOSITORY_ROOT = Path(__file__).parent.parent
FIRST, SECOND = ["test_agreement.py"], ["test_guef_equations.py", "test_evidence.py"]
# Keyed by module and test files: equation number, original code and mutated code.
BREAKS = {
    ("methods/sampling", *FIRST): [
        ("2", "center = total_frames // 2", "center = (total_frames + 1) // 2"),
        ("3", "return round(Fraction", "return int(Fraction"),
        ("4", "min(last, center + extension)", "min(last, center + extension - 1)"),
        ("5", "max(0, center - extension)", "max(0, center - extension + 1)"),
        ("6", "(min(end1 - start1,", "(max(end1 - start1,"),
        ("7", "np.rint(", "np.floor("),
        ("8", "np.arange(num_frames) *", "np.arange(num_frames)[::-1] *"),
    ],
    ("recognition/objective", *FIRST): [
        ("9", "views[view],", "views[0],"),
        (
            "10, 11",
            "F.cross_entropy(logits, labels) / view_count",
            "F.cross_entropy(logits, labels)",
        ),
        ("13", "in reversed(range(len(views)))", "in range(len(views))"),
        ("15", "self.beta * agreement", "agreement"),
    ],
    ("methods/agreement", *FIRST): [
        ("13", "logits2.detach()", "logits2"),
        ("14", "weights * (weights >= threshold)", "weights"),
        ("14", "weights * (weights >= threshold)", "1.0 * (weights >= threshold)"),
        ("14", "(1 if overlap is None else overlap)", "1"),
        ("14", "losses.mean()", "losses.sum()"),
        ("14", "@torch.no_grad()\ndef compute_gate_weights", "def compute_gate_weights"),
    ],
    ("methods/gates", *FIRST): [
        ("14", "certainty(logits2, temperature)", "certainty(logits1, temperature)"),
    ],
    ("recognition/training_loop", *FIRST): [
        ("15", 'config.beta if config.method == "gag" else 0', "config.beta"),
        ("14", "config.alpha) > 0", "config.alpha) >= 0"),
    ],
    ("methods/uncertainty", *FIRST): [
        ("12", "(logits1) / temperature", "(logits1)"),
        ("13", "(log_p1.exp() - log_p2.exp())", "2 * log_p1.exp()"),
        ("14", "math.log(max(logits.shape[-1], 2))", "1"),
    ],
    ("methods/hmha", *SECOND): [
        ("1", "torch.cat([rgb, flow])", "torch.cat([rgb, rgb])"),
        ("1", "SelfAttention(width, heads)", "SelfAttention(width, 1)"),
        ("2", "rgb_weights * flow_weights", "rgb_weights + flow_weights"),
        ("2", "rgb * gate, flow * gate", "rgb * gate, flow"),
        ("3", "zip(self.filters, streams,", "zip(self.filters, (rgb, flow),"),
        ("4", "torch.cat(streams, -1)", "torch.cat([rgb, flow], -1)"),
    ],
    ("methods/evidence", *SECOND): [
        ("5", "evidence.sum(-1) + evidence.shape[-1]", "evidence.sum(-1) + 1"),
        ("6, 7", "prior = evidence1.shape[-1] / scale", "prior = 1 / scale"),
        ("8", " + scaled1 * scaled2 / evidence1.shape[-1]", ""),
        ("9", "combine_evidence(evidence1, evidence2, scale)", "evidence1 / scale"),
        ("10", "attention[..., None] * evidence", "evidence"),
        ("10", "[..., :-1]).clamp(-10, 10).exp()", "[..., :-1]).clamp(-10, 10).exp() + 1"),
    ],
    ("methods/guef", *SECOND): [
        ("4", "self.stream_attention.mean(-1)", "self.stream_attention.amax(-1)"),
    ],
    ("methods/guef_loss", *SECOND): [
        ("11", "ATTENTION_TOP_K_DIVISOR = 9", "ATTENTION_TOP_K_DIVISOR = 7"),
        ("11", "scores=attention", "scores=logits[..., 0]"),
        ("12", "labels, background=0", "labels, background=1"),
        ("13", "(logits, attention, weights, mask)", "(logits, attention, 1, mask)"),
        ("13", "compute_rank_weights(uncertainty,", "compute_rank_weights(-attention,"),
        ("13", "descending=True", "descending=False"),
        ("13", "stable=True).argsort(-1)", "stable=True)"),
        ("13", "(2 * training_progress - 1)", "training_progress"),
        ("13", "[..., -1]).abs()", "[..., -1]).square()"),
        ("14", "alpha = evidence + 1", "alpha = evidence + 2"),
        ("15", "labels / alpha", "labels"),
        ("15", "(1 - uncertainty) *", "1 *"),
        ("15", "evidence.detach()", "evidence"),
        ("16", "self.guide_weight *", ""),
        ("16", "self.evidence_weight *", ""),
        ("16", "self.classification_weight *", ""),
    ],
    ("localization/guef_model", *SECOND): [("13", "training_progress + 1 / step_count", "0.5")],
}


def _run_pytest(directory: Path, test_files: list[str]) -> None:
    sys.path.insert(0, str(directory))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    paths = [str(REPOSITORY_ROOT / "tests" / name) for name in test_files]
    options = ["-xq", "--tb=no", "--hypothesis-profile=unshrunk", "-o", "pythonpath="]
    sys.exit(pytest.main([*options, *paths]))


def run_mutant(
    module: str, test_files: list[str], original_code: str, mutated_code: str
) -> int | None:
    """Return pytest's exit code with `original_code` replaced by `mutated_code` in `module`."""
    with tempfile.TemporaryDirectory() as directory:
        package_copy = shutil.copytree(REPOSITORY_ROOT / "twoview", Path(directory) / "twoview")
        path = package_copy / f"{module}.py"
        source = path.read_text(encoding="utf-8")
        assert original_code in source, f"{module}.py does not contain {original_code!r}"
        path.write_text(source.replace(original_code, mutated_code, 1), encoding="utf-8")
        child = multiprocessing.get_context("fork").Process(
            target=_run_pytest, args=(Path(directory), test_files)
        )
        child.start()
        child.join()
        return child.exitcode


if __name__ == "__main__":
    assert run_mutant("methods/uncertainty", FIRST + SECOND, "", "") == pytest.ExitCode.OK
    missed_count = 0
    for (module, *test_files), mutations in BREAKS.items():
        for equation, original_code, mutated_code in mutations:
            exit_code = run_mutant(module, test_files, original_code, mutated_code)
            is_caught = exit_code == pytest.ExitCode.TESTS_FAILED
            missed_count += not is_caught
            status = "caught" if is_caught else "MISSED"
            print(f"{status}: {module}, eq. {equation}: {original_code!r}", flush=True)
    sys.exit(missed_count)
