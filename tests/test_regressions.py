"""The cases of `../shared/data/regressions`. Those of `tools` are in `test_tool_exports.py`."""

import json

import numpy as np
import pytest
from conftest import run_cli

from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.video.io import read_frames
from twoview.workflows.validation import InspectionSettings, load_annotations


@pytest.fixture
def regression_directory(shared_directory):
    if not (shared_directory / "regressions").is_dir():
        pytest.skip("the directory ../shared/data/regressions does not exist")
    return shared_directory / "regressions"


@pytest.mark.parametrize(
    ("name", "duration", "expected"),
    [
        ("browser_recording", 20.7, [["groom", 12, 15]]),
        ("browser_recording_dropped_frames", 20, [["groom", 12, 15], ["rear", 15.6, 19]]),
    ],
)
def test_webm_without_duration_header_preserves_annotations(
    name, duration, expected, regression_directory
):
    annotations = load_annotations(regression_directory / name, InspectionSettings())
    assert annotations.segments[["label", "start", "end"]].to_numpy().tolist() == expected
    assert annotations.videos[0].seconds == pytest.approx(duration, abs=0.05)


@pytest.mark.parametrize(
    ("name", "message"), [("raw_h264", "Raw H.264"), ("folders_of_frames", "frame images")]
)
def test_unsupported_video_format_is_reported(name, message, regression_directory):
    with pytest.raises(TwoviewError, match=message):
        load_annotations(regression_directory / name, InspectionSettings())


def run_score(directory, ground_truth, predictions, *arguments, **options):
    paths = ["--ground-truth", directory / ground_truth, "--predictions", directory / predictions]
    return run_cli("score", *paths, *arguments, **options)


@pytest.mark.parametrize(
    ("ground_truth", "predictions", "invalid_file"),
    [
        ("truth_frames", "found.json", "labels.csv"),
        ("gt.json", "found_frames.json", "found_frames.json"),
    ],
)
def test_score_rejects_timestamps_exceeding_video_duration(
    ground_truth, predictions, invalid_file, regression_directory
):
    directory = regression_directory / "score"
    error = run_score(directory, ground_truth, predictions, expect_failure=True)
    assert f"{invalid_file}: most times are far beyond" in error


@pytest.mark.parametrize(
    "arguments",
    [
        ("truth_seconds", "found.json"),
        ("truth_frames", "found.json", "times=frames"),
        ("gt.json", "found_case.json"),
    ],
)
def test_score_of_matching_detections_is_100(arguments, regression_directory):
    output = run_score(regression_directory / "score", *arguments, "--json")
    assert json.loads(output)["map_avg"] == pytest.approx(100)


def test_slowfast_error_for_one_small_clip_lists_relevant_settings(regression_directory, tmp_path):
    settings = {"backbone": "slowfast-tiny", "frames": 4, "size": 32, "batch_size": 1, "epochs": 1}
    with pytest.raises(TwoviewError, match="size=32.*batch_size"):
        train("gag-demo", regression_directory / "slowfast_one_clip", tmp_path / "run", **settings)


@pytest.mark.parametrize(("name", "axis"), [("mirror_hflip.mp4", 2), ("mirror_vflip.mp4", 1)])
def test_mirrored_video_is_flipped(name, axis, regression_directory):
    plain_frames = read_frames(regression_directory / "video/plain.mp4", [0, 9])
    frames = read_frames(regression_directory / "video" / name, [0, 9])
    assert np.array_equal(frames, np.flip(plain_frames, axis))


@pytest.mark.parametrize("name", ["hdr_hlg.mp4", "hdr_pq.mp4"])
def test_hdr_video_is_tone_mapped(name, regression_directory):
    [frame] = read_frames(regression_directory / "video" / name, [0])
    expected = [[255] * 3, [118] * 3, [200, 40, 40], [40, 200, 40]]
    np.testing.assert_allclose(frame[24, [20, 60, 100, 140]].astype(int), expected, atol=14)
