"""Detection mAP and soft-NMS, against reference implementations and published scores."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.baselines import compute_reference_map
from twoview.core.intervals import apply_soft_nms, compute_iou
from twoview.core.thresholds import DEFAULT_THRESHOLDS
from twoview.data.annotation_set import AMBIGUOUS, AnnotationSet, Video, create_annotation_table
from twoview.data.detections import COLUMNS
from twoview.evaluation.detection import score_detections

# Few distinct values, so that ties and exact thresholds are common.
interval_bounds = st.tuples(st.integers(0, 12), st.integers(0, 6)).map(
    lambda s: (s[0] / 2, (s[0] + s[1]) / 2)
)


def create_segment_strategy(videos, labels, **size_limits):
    segment_strategy = st.tuples(st.sampled_from(videos), st.sampled_from(labels), interval_bounds)
    return st.lists(segment_strategy.map(lambda s: (s[0], s[1], *s[2])), **size_limits)


@given(
    create_segment_strategy("ab", "xy", min_size=1, max_size=10),
    create_segment_strategy("ab", [AMBIGUOUS], max_size=2),
    st.lists(st.integers(0, 5), min_size=25, max_size=25),
    create_segment_strategy("abc", "xyz", max_size=25),
    st.sampled_from(["seconds", "snippets"]),
)
def test_score_detections_matches_the_reference_loop(
    true_segments, ambiguous_segments, scores, detections, protocol
):
    videos = [
        Video(name, tuple({s[1] for s in true_segments if s[0] == name}), "test") for name in "ab"
    ]
    ground_truth = AnnotationSet(
        Path(), videos, create_annotation_table(true_segments + ambiguous_segments)
    )
    detections = pd.DataFrame(
        [(*f, s) for f, s in zip(detections, scores, strict=False)], columns=COLUMNS
    )
    score = score_detections(ground_truth, detections, protocol)
    expected = compute_reference_map(
        ground_truth.segments, ground_truth.ambiguous, detections, DEFAULT_THRESHOLDS, protocol
    )
    assert score.ap.mean().tolist() == pytest.approx(expected)
    warning_conditions = [
        detections["video"].eq("c").any(),
        (~detections["label"].isin(ground_truth.segments["label"])).any(),
    ]
    assert len(score.warnings) == sum(warning_conditions)


@given(st.lists(interval_bounds, max_size=15), st.integers(0, 99))
def test_soft_nms_matches_the_reference_algorithm(intervals, seed):
    intervals = np.array(intervals).reshape(-1, 2)
    scores = np.random.default_rng(seed).random(len(intervals))
    expected = scores.copy()
    remaining_indices = list(range(len(scores)))
    while remaining_indices:
        best_index = max(remaining_indices, key=lambda i: expected[i])
        remaining_indices.remove(best_index)
        expected[remaining_indices] *= np.exp(
            -(compute_iou(intervals[best_index], intervals[remaining_indices]) ** 2) / 0.3
        )
    assert apply_soft_nms(intervals, scores) == pytest.approx(expected)


OFFICIAL_MAP = [68.46, 62.54, 53.71, 44.13, 33.53, 22.95, 12.24, 42.51]
SNIPPET_PROTOCOL_MAP = [68.08, 63.04, 54.06, 45.65, 37.15, 25.00, 12.37, 43.62]


@pytest.mark.parametrize(
    ("detections", "annotation_source", "protocol", "expected"),
    [
        (
            "stpn",
            "basnet_gt.json",
            "seconds",
            [52.12, 44.20, 34.70, 26.06, 17.70, 10.09, 4.99, 27.12],
        ),
        (
            "pmil_base",
            "actionformer_thumos14.json",
            "seconds",
            [68.34, 62.40, 53.60, 44.03, 33.48, 22.92, 12.23, 42.43],
        ),
        ("pmil_base", "official", "seconds", OFFICIAL_MAP),
        ("pmil_base", "Thumos14reduced-Annotations", "seconds", OFFICIAL_MAP),
        ("pmil_base", "official", "snippets", SNIPPET_PROTOCOL_MAP),
        ("pmil_base", "Thumos14reduced-Annotations", "snippets", SNIPPET_PROTOCOL_MAP),
    ],
)
def test_score_command_reproduces_published_thumos14_scores(
    shared_directory, detections, annotation_source, protocol, expected
):
    file_arguments = [
        "--ground-truth",
        shared_directory / "thumos14/annotations" / annotation_source,
    ]
    file_arguments += ["--predictions", shared_directory / f"thumos14/detections/{detections}.json"]
    score = json.loads(run_cli("score", *file_arguments, "--protocol", protocol, "--json"))
    assert list(score["map"]) == ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6", "0.7"]
    # The reference values have two decimals.
    actual = np.round([*score["map"].values(), score["map_avg"]], 2)
    assert actual == pytest.approx(expected, abs=0.02 + 1e-9)


def test_help_and_score_commands_do_not_import_torch(feature_directory, tmp_path):
    (tmp_path / "none.json").write_text('{"results": {"scene_03": []}}')
    score_arguments = [
        "score",
        "--ground-truth",
        feature_directory / "gt.json",
        "--predictions",
        tmp_path / "none.json",
    ]
    program = "import sys; sys.modules['torch'] = None; from twoview.cli import main; main()"
    for arguments in (["--help"], ["presets"], score_arguments):
        result = subprocess.run(
            [sys.executable, "-c", program, *arguments], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert result.stdout, result.stderr
