"""Corrupt videos, batches with an invalid file, the cache, and settings.ini."""

import json
import shutil
import subprocess
import tracemalloc

import av
import numpy as np
import pytest
from conftest import FORMAT_1_DIRECTORY, SCRIPTS_DIRECTORY

from twoview.core.environment import load_settings
from twoview.core.errors import TwoviewError
from twoview.core.intervals import apply_soft_nms
from twoview.data.synthetic import write_untrimmed_videos
from twoview.experiment import train
from twoview.features import extraction
from twoview.features.extraction import extract
from twoview.localization.boundary_head import decode_regressed_intervals
from twoview.localization.decoding import vote_segments
from twoview.video.clock import SnippetReader, read_duration
from twoview.video.io import count_frames, read_frames
from twoview.video.writing import write_video

SHORT_TRAINING = {"steps": 2, "members": 1, "calibration_folds": 0, "extractor": "flow"}


def read_brightness(path):
    """Return the mean brightness of the top rows at each second, and the duration in seconds."""
    snippets = SnippetReader(path, lambda height, width: (16, 16), ticks=[1], length=2, rate=2)
    return np.array([snippet[0, :6].mean() for snippet in snippets]), snippets.seconds


def test_decoding_yields_all_frames_when_timestamps_restart(tmp_path):
    for name, gray_level in (("a.ts", 40), ("b.ts", 200)):
        write_video(tmp_path / name, [np.full((48, 64, 3), gray_level, np.uint8)] * 50)
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join((tmp_path / n).read_bytes() for n in ("a.ts", "b.ts")))
    brightness, seconds = read_brightness(path)
    assert brightness == pytest.approx([40, 40, 200, 200], abs=5)
    assert seconds == pytest.approx(4, abs=0.05)
    assert count_frames(path) == 100
    assert read_duration(path, min_expected_seconds=3.5) == pytest.approx(4, abs=0.05)


def test_decoding_drops_only_the_corrupt_frame(tmp_path, capsys):
    path = tmp_path / "a.mp4"
    write_video(path, (np.full((48, 64, 3), 2 * i, np.uint8) for i in range(100)))
    with av.open(path) as container:
        byte_offset = [packet.pos for packet in container.demux(video=0)][40]
    with path.open("r+b") as file:
        file.seek(byte_offset)
        file.write(b"\xff" * 4)  # the length prefix of the packet's first NAL unit
    assert count_frames(path) == 99
    assert "1 damaged" in capsys.readouterr().err
    assert read_frames(path, [98]).mean() == pytest.approx(198, abs=8)
    assert read_brightness(path)[1] == pytest.approx(4, abs=0.05)


def test_concatenated_and_corrupt_videos_decode_to_20_seconds(shared_directory):
    brightness, seconds = read_brightness(shared_directory / "footage/joined.ts")
    assert np.flatnonzero(brightness > (brightness.min() + brightness.max()) / 2).tolist() == [
        12,
        13,
        14,
    ]
    assert [
        seconds,
        read_brightness(shared_directory / "footage/one_bad_frame.mp4")[1],
    ] == pytest.approx([20, 20], abs=0.05)


@pytest.mark.parametrize(
    ("task", "valid_name"), [("recognition", "clip.mp4"), ("localization", "features.npy")]
)
def test_predict_isolates_an_invalid_file_and_can_be_repeated(tmp_path, task, valid_name):
    invalid_path = tmp_path / f"bad{valid_name[-4:]}"
    invalid_path.write_text("corrupt")
    command = [
        SCRIPTS_DIRECTORY / "twoview",
        "predict",
        FORMAT_1_DIRECTORY / task,
        invalid_path,
        FORMAT_1_DIRECTORY / valid_name,
        "--json",
        "--out",
        tmp_path / "out",
    ]
    for _ in range(2):
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert "bad." in result.stderr
        assert "exist" not in result.stderr
        assert ["error" in prediction for prediction in json.loads(result.stdout)] == [True, False]
        (tmp_path / "out/predictions.csv").unlink()  # simulates an interrupted command


def test_run_stores_frames_of_private_videos_only_with_keep_frames(clip_directory, tmp_path):
    private_directory = shutil.copytree(
        clip_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt")
    )
    for name, settings in (("default", {}), ("explicit", {"keep_frames": True})):
        run = train("gag-demo", private_directory, tmp_path / name, epochs=1, frames=2, **settings)
        assert (run.folder / "frames.zip").exists() == bool(settings)


@pytest.fixture
def scene_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))
    return write_untrimmed_videos(tmp_path / "scenes", count=4)


@pytest.fixture
def encoded_videos(monkeypatch):
    """The names of the videos passed to `encode_video`."""
    names = []
    encode = extraction.ExtractionPipeline.encode_video
    monkeypatch.setattr(
        extraction.ExtractionPipeline,
        "encode_video",
        lambda self, video, *arguments: names.append(video.name) or encode(self, video, *arguments),
    )
    return names


def test_cache_is_keyed_by_content_and_rebuilds_corrupt_entries(
    scene_directory, tmp_path, encoded_videos
):
    train("localization", scene_directory, tmp_path / "run", **SHORT_TRAINING)
    moved_directory = scene_directory.rename(tmp_path / "renamed")
    first_entry, second_entry, *_ = sorted((tmp_path / "cache").rglob("*.npy"))
    first_entry.write_bytes(first_entry.read_bytes()[:200])
    second_entry.with_suffix(".json").write_text("{")
    (tmp_path / "cache/video-index-1.sqlite").write_text("not a database" * 20)
    train("localization", moved_directory, tmp_path / "run", **SHORT_TRAINING)
    assert len(encoded_videos) == 4 + 2
    shutil.rmtree(tmp_path / "cache")
    assert train("localization", moved_directory, tmp_path / "run", **SHORT_TRAINING).is_finished


def test_cache_supports_concurrent_processes(scene_directory, tmp_path):
    arguments = [f"{name}={value}" for name, value in SHORT_TRAINING.items()]
    commands = (
        [
            SCRIPTS_DIRECTORY / "twoview",
            "train",
            "localization",
            "--data",
            scene_directory,
            "--out",
            tmp_path / n,
            *arguments,
        ]
        for n in "ab"
    )
    assert [process.wait() for process in list(map(subprocess.Popen, commands))] == [0, 0]


def test_sidecar_features_are_reused_unless_stale(scene_directory, tmp_path, encoded_videos):
    extract(scene_directory / "videos", scene_directory / "videos", "flow")
    train("localization", scene_directory, tmp_path / "a", **SHORT_TRAINING)
    assert len(encoded_videos) == 4
    run = train(
        "localization", scene_directory, tmp_path / "b", snippet_seconds=1.28, **SHORT_TRAINING
    )
    assert run.record["data"]["features"]["snippet_seconds"] == 1.28
    assert len(encoded_videos) == 8
    with (scene_directory / "videos/scene_00.mp4").open("ab") as file:
        file.write(bytes(8))
    train("localization", scene_directory, tmp_path / "c", **SHORT_TRAINING)
    assert len(encoded_videos) == 12


def test_proposal_memory_is_linear_in_the_action_length():
    snippet_count = round(4 * 3600 / 0.64)
    class_scores = np.full(snippet_count, 0.9)
    offsets = np.full((snippet_count, 2), 3.0)
    tracemalloc.start()
    intervals = decode_regressed_intervals(class_scores, offsets, receptive_radius=3)
    apply_soft_nms(intervals, np.ones(len(intervals)))
    vote_segments(class_scores, offsets, np.ones_like(offsets))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**27


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[TwoView]\nworkers = 2", r"section \[TwoView\]"),
        ("[paths]\nruns = here", r"section \[paths\]"),
        ("[twoview]\nworkers = many", "settings.ini: Setting workers=many"),
        ("workers = 2", "cannot be read as an INI file"),
    ],
)
def test_load_settings_rejects_an_invalid_settings_file(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.ini").write_text("[DEFAULT]\nlib_name = another program")
    assert load_settings().workers == "auto"
    (tmp_path / "settings.ini").write_text(text)
    with pytest.raises(TwoviewError, match=message):
        load_settings()
