"""Videos are decoded and timed as a player shows them, and blank frames are not observed."""

import struct

import numpy as np
import pytest
from conftest import FORMAT_1_DIRECTORY
from typer.testing import CliRunner

from twoview.cli import app
from twoview.core.storage import read_json, write_json
from twoview.data.durations import read_frame_rate
from twoview.experiment import train
from twoview.features.extraction import ExtractionPipeline, extract
from twoview.features.extractors import FlowExtractor
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.predict import load_run
from twoview.video.clock import SnippetReader, read_duration
from twoview.video.display import tone_map_pixels
from twoview.video.io import read_frames
from twoview.video.writing import write_video
from twoview.workflows.annotation_summary import load_annotations_as_prediction

SCENE_PATH = FORMAT_1_DIRECTORY.with_name("format-1-recipes") / "scene.mp4"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")


def pack_display_matrix(a, b, c, d):
    return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)


def copy_with_display_matrix(source_path, path, matrix):
    """Copy an MP4 file, with (x, y) displayed at (ax + cy, bx + dy) for `matrix` (a, b, c, d)."""
    prefix, marker, track = source_path.read_bytes().partition(b"tkhd")
    track = track.replace(pack_display_matrix(1, 0, 0, 1), pack_display_matrix(*matrix), 1)
    path.write_bytes(prefix + marker + track)
    return path


@pytest.fixture
def video_path(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (10, 32, 48, 3), np.uint8)
    write_video(tmp_path / "plain.mp4", frames)
    return tmp_path / "plain.mp4"


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((-1, 0, 0, 1), lambda frame: frame[:, ::-1]),
        ((1, 0, 0, -1), lambda frame: frame[::-1]),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda frame: frame.swapaxes(0, 1)[::-1, ::-1]),
        ((0, 1, -1, 0), lambda frame: frame.swapaxes(0, 1)[:, ::-1]),
        ((-1, 0, 0, -1), lambda frame: frame[::-1, ::-1]),
    ],
)
def test_read_frames_applies_the_display_matrix(matrix, transform, video_path, tmp_path):
    path = copy_with_display_matrix(video_path, tmp_path / "transformed.mp4", matrix)
    assert np.array_equal(read_frames(path, [4])[0], transform(read_frames(video_path, [4])[0]))


@pytest.mark.parametrize("transfer_name", ["pq", "hlg"])
def test_tone_mapping_is_monotonic_and_preserves_neutral_gray(transfer_name):
    ramp = np.arange(0, 65536, 15, np.uint16)[None, :, None].repeat(3, -1)
    [pixels] = tone_map_pixels(ramp, transfer_name, 9).astype(int)
    assert (np.diff(pixels, axis=0) >= 0).all()
    assert np.ptp(pixels, axis=1).max() <= 1
    assert pixels[0, 0] == 0
    assert pixels[-1, 0] >= 250


def test_features_are_reextracted_only_if_display_transform_is_missing(video_path, tmp_path):
    mirrored_path = copy_with_display_matrix(video_path, tmp_path / "mirrored.mp4", (-1, 0, 0, 1))
    pipeline = ExtractionPipeline(FlowExtractor())
    feature_paths = pipeline.extract_videos([video_path, mirrored_path])
    for path in feature_paths:  # imitates an earlier version's features
        metadata = read_json(path.with_suffix(".json"))
        metadata.pop("display_transform", None)
        write_json(path.with_suffix(".json"), metadata)
        np.save(path, np.zeros_like(np.load(path)))
    pipeline.extract_videos([video_path, mirrored_path])
    assert [np.load(path).any() for path in feature_paths] == [False, True]


def test_duration_of_concatenated_transport_streams_is_their_sum(tmp_path):
    write_video(tmp_path / "part.ts", np.zeros((50, 32, 32, 3), np.uint8))
    (tmp_path / "joined.ts").write_bytes((tmp_path / "part.ts").read_bytes() * 3)
    assert read_duration(tmp_path / "joined.ts", 1e-3) == pytest.approx(6)


def test_measured_duration_matches_the_decoded_timestamps(shared_directory):
    expected_frames = read_json(shared_directory / "videos/expected.json")
    paths = [
        *(shared_directory / "videos" / name for name in expected_frames),
        *shared_directory.glob("footage/*"),
        *shared_directory.glob("regressions/browser*/*.webm"),
        shared_directory / "regressions/raw_h264/a.h264",
    ]
    for path in paths:
        if "refuse" not in expected_frames.get(path.name, {}):
            reader = SnippetReader(path, lambda height, width: (8, 8), rate=1)
            list(reader)
            assert read_duration(path, np.inf) == pytest.approx(reader.seconds, abs=0.07), path


def test_frame_rate_is_measured_if_the_header_has_none(shared_directory):
    path = shared_directory / "regressions/browser_recording/a.webm"
    assert read_frame_rate(path) == pytest.approx(200 / 20.7, abs=0.05)


def test_summary_excludes_blank_and_frozen_time_but_not_pauses_or_segments(tmp_path, capsys):
    inactive_ranges = {"blank": [[90, 100.48]], "still": [[0, 10], [40, 80]]}
    segments = [Segment("sleep", 70, 85, 1, 0)]
    timeline = Timeline(tmp_path / "a.mp4", 100, segments, inactive_ranges=inactive_ranges)
    table = Prediction([timeline]).summary(bin_seconds=50)
    assert table["observed_seconds"].tolist() == [40, 20]
    assert table["frozen_seconds"].tolist() == [10, 20]
    assert "excludes 30.0 s of frozen or motionless footage" in capsys.readouterr().err


@pytest.fixture(scope="module", params=["localization", "recognition"])
def predictor(request, clip_directory, tmp_path_factory):
    if request.param == "localization":
        extractor = str(FORMAT_2_DIRECTORY / "dinov2")
        return load_run(FORMAT_2_DIRECTORY / "localization", "cpu", extractor=extractor)
    run_directory = tmp_path_factory.mktemp("run")
    train("recognition", clip_directory, run_directory, weights="random", size=32)
    return load_run(run_directory, "cpu")


@pytest.mark.parametrize("failure", ["blank", "frozen"])
def test_observed_seconds_exclude_footage_after_camera_failure(predictor, failure, tmp_path):
    frames = read_frames(SCENE_PATH, range(500))
    last_frame = frames[-1] * (failure == "frozen")
    write_video(tmp_path / "failed.mp4", [*frames, *[last_frame] * 1200])
    [timeline] = predictor.predict(tmp_path / "failed.mp4", timeline=True).results
    timeline.segments.clear()
    table = Prediction([timeline], known_classes=["sway"]).summary()
    assert timeline.seconds == pytest.approx(68)
    assert table["observed_seconds"].item() == pytest.approx(20, abs=1.5)


@pytest.mark.parametrize("uses_features", [False, True])
@pytest.mark.parametrize("failure", ["blank", "frozen"])
def test_annotation_summary_excludes_footage_after_camera_failure(failure, uses_features, tmp_path):
    frames = read_frames(SCENE_PATH, range(500))
    directory = tmp_path / "data"
    write_video(directory / "a.mp4", [*frames, *[frames[-1] * (failure == "frozen")] * 1200])
    if uses_features:
        extract(directory, tmp_path / "features", "flow")
        directory = tmp_path / "features"
    (directory / "labels.csv").write_text("video,label,start,end\na,sway,3,\na,sway,60,62")
    table = load_annotations_as_prediction(directory).summary()
    assert table["count"].item() == 2
    assert table["observed_seconds"].item() == pytest.approx(22, abs=1.5)
    if not uses_features:
        result = CliRunner().invoke(app, ["summary", str(directory), "--no-scan"])
        assert result.stdout.split()[-2:] == ["68.0", "0.0"]
