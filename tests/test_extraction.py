"""Frame skipping, parallelism and resuming do not change the extracted features."""

import shutil
import subprocess

import av
import numpy as np
import pytest
import torch
from conftest import SCRIPTS_DIRECTORY, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from twoview.core.environment import load_settings
from twoview.core.errors import TwoviewError
from twoview.data.synthetic import write_untrimmed_videos
from twoview.features import checkpoint
from twoview.features.extraction import ExtractionPipeline, extract
from twoview.features.store import read_feature_metadata
from twoview.video import clock
from twoview.video.clock import SnippetReader
from twoview.video.decoding import VideoDecoder
from twoview.video.scenes import select_keyframes


def write_panning_video(path, seconds, fps=30, size=(48, 64), gop_options="keyint=40:open-gop=1"):
    """Write an H.264 video in which all frames differ and most are B-frames."""
    texture = np.random.default_rng(0).integers(0, 256, (size[0] // 8, 64, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(size[1] // 16, 1)
    with av.open(path, "w") as container:
        options = {"x264-params": f"{gop_options}:b-adapt=0:bframes=3", "preset": "veryfast"}
        stream = container.add_stream("libx264", fps, options, height=size[0], width=size[1])
        for index in range(seconds * fps):
            image = np.ascontiguousarray(np.roll(texture, index, 1)[:, : size[1]])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    return path


def create_snippet_reader(path, **options):
    return SnippetReader(path, lambda height, width: (24, 32), (0, 2, 6), 8, **options)


def assert_skipping_and_seeking_preserve_frames(path, monkeypatch):
    reader = create_snippet_reader(path, threads=2)
    snippets = np.array(list(reader))
    with monkeypatch.context() as patch:
        patch.setattr(SnippetReader, "_is_requested", lambda *_: True)
        unskipped_reader = create_snippet_reader(path)
        assert np.array_equal(snippets, list(unskipped_reader)), path
    assert reader.seconds == unskipped_reader.seconds
    for first_snippet in {len(snippets) // 3, len(snippets) // 2, len(snippets) - 1}:
        resumed_reader = create_snippet_reader(
            path, first=first_snippet, seek_points=reader.seek_points
        )
        assert np.array_equal(list(resumed_reader), snippets[first_snippet:]), (path, first_snippet)
        assert resumed_reader.seconds == reader.seconds


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mkv", {"fps": 60}),
        ("a.ts", {"gop_options": "keyint=40:interlaced=1"}),
        ("a.avi", {"gop_options": "keyint=40"}),
        ("refreshing.mp4", {"gop_options": "keyint=40:intra-refresh=1"}),
        ("large.mp4", {"size": (480, 640)}),
    ],
)
def test_snippet_reader_output_is_unchanged_by_skipping_threads_and_seeking(
    tmp_path, monkeypatch, name, options
):
    assert_skipping_and_seeking_preserve_frames(
        write_panning_video(tmp_path / name, 6, **options), monkeypatch
    )


def test_snippet_reader_output_is_unchanged_by_skipping_and_seeking_in_real_files(
    shared_directory, monkeypatch
):
    monkeypatch.setattr(clock, "_SEEK_POINT_INTERVAL_SECONDS", 0)
    readable_count = 0
    for path in [
        *(shared_directory / "videos").iterdir(),
        *(shared_directory / "footage").iterdir(),
    ]:
        try:
            list(create_snippet_reader(path))
        except TwoviewError:
            continue
        assert_skipping_and_seeking_preserve_frames(path, monkeypatch)
        readable_count += 1
    assert readable_count > 30


@pytest.fixture
def decoded_timestamps(monkeypatch):
    """The timestamps of all decoded frames, in seconds."""
    timestamps = []
    decode_packet = VideoDecoder.decode_packet

    def record_timestamps(video, packet):
        frames = decode_packet(video, packet)
        timestamps.extend(frame.time for frame in frames)
        return frames

    monkeypatch.setattr(VideoDecoder, "decode_packet", record_timestamps)
    return timestamps


def test_snippet_reader_skips_decoding_unsampled_frames(tmp_path, decoded_timestamps):
    list(create_snippet_reader(write_panning_video(tmp_path / "a.mp4", 4, fps=60)))
    assert len(decoded_timestamps) < 0.7 * 240


def test_extraction_resumes_from_checkpoint(
    tmp_path, monkeypatch, tiny_vit_path, decoded_timestamps
):
    video = write_panning_video(tmp_path / "long.mp4", 100, fps=10)
    [expected_path] = extract(video, tmp_path / "uninterrupted", tiny_vit_path)
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    save_if_due = checkpoint.ExtractionCheckpoint.save_if_due

    def save_and_interrupt(self, reader):
        save_if_due(self, reader)
        if len(self.states) > 90:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.ExtractionCheckpoint, "save_if_due", save_and_interrupt)
        extract(video, tmp_path / "resumed", tiny_vit_path)
    max(load_settings().cache.glob("unfinished/*/*"), key=lambda p: int(p.stem)).write_text(
        "corrupt"
    )
    decoded_timestamps.clear()
    [resumed_path] = extract(video, tmp_path / "resumed", tiny_vit_path)
    assert np.array_equal(np.load(resumed_path), np.load(expected_path))
    assert read_feature_metadata(resumed_path) == read_feature_metadata(expected_path)
    assert 40 < min(decoded_timestamps) < 47
    assert not any(load_settings().cache.glob("unfinished/*"))


def test_parallel_extraction_matches_serial_extraction(tmp_path, tiny_vit_path, monkeypatch):
    video_directory = write_untrimmed_videos(tmp_path / "scenes", count=3) / "videos"
    serial_paths = extract(video_directory, tmp_path / "serial", tiny_vit_path)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    extract(video_directory, tmp_path / "threads", tiny_vit_path)
    torch.set_num_threads(thread_count)
    arguments = [
        "extract",
        video_directory,
        "--extractor",
        tiny_vit_path,
        "--device",
        "cpu",
        "--out",
    ]
    run_cli(*arguments, tmp_path / "processes", "--processes", 2)
    for directory in ("threads", "processes"):
        for path in serial_paths:
            assert np.allclose(np.load(tmp_path / directory / path.name), np.load(path), atol=0.02)

    (video_directory / "bad.mp4").write_text("corrupt")
    launcher = [
        SCRIPTS_DIRECTORY / "torchrun",
        "--standalone",
        "--nproc-per-node",
        "2",
        "--no-python",
    ]
    command = [*launcher, SCRIPTS_DIRECTORY / "twoview", *arguments, tmp_path / "torchrun"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert "1 video could not be extracted" in result.stderr
    assert len(list((tmp_path / "torchrun").glob("*.npy"))) == 3


def test_extraction_progress_counts_only_the_remaining_seconds(tmp_path, monkeypatch):
    extract(write_panning_video(tmp_path / "extracted.mp4", 3), tmp_path / "out", "flow")
    shutil.copy(write_panning_video(tmp_path / "a.mp4", 2), tmp_path / "b.mp4")
    progress_bars = []
    encode = ExtractionPipeline.encode_video
    monkeypatch.setattr(
        ExtractionPipeline,
        "encode_video",
        lambda *arguments: progress_bars.append(arguments[-1].bar) or encode(*arguments),
    )
    extract(tmp_path, tmp_path / "out", "flow")
    assert [progress_bars[0].n, progress_bars[0].total] == pytest.approx([4, 4], abs=0.1)


@settings(max_examples=50)
@given(st.lists(st.sampled_from([0, 90, 250]), min_size=1, max_size=24), st.integers(1, 8))
def test_select_keyframes_returns_one_keyframe_per_scene(gray_levels, target_count):
    gray_levels = np.array(gray_levels, np.uint8)
    keyframe_indices = select_keyframes(
        np.tile(gray_levels[:, None, None, None], (1, 10, 10, 3)), target_count
    )
    assert len(set(keyframe_indices)) == 1 + np.count_nonzero(np.diff(gray_levels))
    assert (gray_levels[keyframe_indices] == gray_levels).all()
    assert (np.diff(keyframe_indices) >= 0).all()
