"""Frame-accurate decoding across codecs, containers and decoder backends."""

import json
import os
import shutil
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twoview.core.errors import TwoviewError
from twoview.video import decoding
from twoview.video.clock import SnippetReader
from twoview.video.index import index_videos
from twoview.video.io import count_frames, read_frames, select_decoder
from twoview.video.writing import write_video


@pytest.fixture(params=["with decord", "without decord"])
def decoder_backend(request, monkeypatch):
    if request.param == "without decord":
        monkeypatch.setitem(sys.modules, "decord", None)
    assert request.param == "with decord" or select_decoder(True) == "pyav"


def render_frame_id(frame_id):
    """Return a frame that encodes `frame_id` as a 10-bit barcode."""
    image = np.zeros((96, 160, 3), np.uint8)
    image[32:56] = np.repeat([255 * (frame_id >> bit & 1) for bit in range(10)], 16)[:, None]
    image[64:, frame_id % 150 :][:, :10] = 200
    return image


def decode_frame_ids(frames):
    return ((frames[:, 44, 8:160:16, 0] > 127) @ (1 << np.arange(10))).tolist()


def encode_video(path, codec, timestamps, options=None, time_base=Fraction(1, 25), frame_ids=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options or {})
        codec_context = stream.codec_context
        codec_context.width = 160
        codec_context.height = 96
        codec_context.pix_fmt = "yuv420p"
        codec_context.time_base = time_base
        for frame_id, timestamp in zip(
            frame_ids or range(len(timestamps)), timestamps, strict=True
        ):
            frame = av.VideoFrame.from_ndarray(render_frame_id(frame_id), format="rgb24")
            frame.pts = timestamp
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("pyramid.mp4", "libx264", {"g": "20", "bf": "3"}),
        ("open_gop.mkv", "libx264", {"x264-params": "open-gop=1:keyint=16:scenecut=0"}),
        ("refresh.mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=16"}),
        ("plain.avi", "mpeg4", {"g": "12"}),
        ("reordered.avi", "mpeg4", {"g": "15", "bf": "2"}),
        ("broadcast.ts", "mpeg2video", {"g": "12", "bf": "2"}),
    ],
)
def test_read_frames_in_any_order_matches_sequential_decoding(
    tmp_path, decoder_backend, name, codec, options
):
    path = encode_video(tmp_path / name, codec, range(90), options)
    all_frames = read_frames(path, range(count_frames(path)))
    assert decode_frame_ids(all_frames) == list(range(90))

    @settings(max_examples=30)
    @given(st.lists(st.integers(0, 89), min_size=1, max_size=8))
    def check_random_access(indices):
        assert np.array_equal(read_frames(path, indices), all_frames[indices])

    check_random_access()


def test_read_frames_decodes_camera_and_editor_files(shared_directory, decoder_backend):
    rng = np.random.default_rng(0)
    expected_colors = [[255] * 3, [200, 40, 40], [40, 200, 40], [0] * 3]
    for name, expected in json.loads(
        (shared_directory / "videos/expected.json").read_bytes()
    ).items():
        path = shared_directory / "videos" / name
        if expected.get("refuse"):
            with pytest.raises(TwoviewError, match=name):
                count_frames(path)
            continue
        frame_ids = np.array(expected["shows"])
        frame_count = len(frame_ids)
        assert count_frames(path) == frame_count, name
        for indices in (
            np.arange(frame_count),
            [frame_count - 1],
            *rng.integers(frame_count, size=(4, 5)),
        ):
            frames = read_frames(path, indices)
            assert decode_frame_ids(frames) == frame_ids[indices].tolist(), name
        if name != "grey.mp4":
            assert np.abs(frames[0, 12, 20:160:40] - np.array(expected_colors)).max() < (
                50 if "gif" in name else 8
            ), name


def test_hmdb51_frame_counts_and_frames_match_sequential_decoding(
    shared_directory, decoder_backend
):
    expected_counts = {
        "April": 408,
        "(HQ)": 242,
        "Golf": 89,
        "RATRACE": 72,
        "School": 74,
        "Truman": 48,
    }
    for name_prefix, frame_count in expected_counts.items():
        [path] = (shared_directory / "hmdb51/hmdb51_org").glob(f"*/{name_prefix}*")
        with av.open(str(path), "r", **decoding.LENIENT_OPEN_OPTIONS) as container:
            sequential_frames = np.stack(
                [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            )
        assert count_frames(path) == frame_count
        for indices in (
            np.arange(frame_count),
            [frame_count - 1],
            np.linspace(0, frame_count - 1, 7).astype(int),
        ):
            assert (
                np.abs(
                    read_frames(path, indices) - sequential_frames[indices].astype(np.int16)
                ).max()
                <= 3
            )


def test_index_disables_decord_for_reordered_frames(tmp_path):
    """decord misreads B-frames only intermittently, so a frame comparison would be unreliable."""
    paths = [
        encode_video(tmp_path / f"{b_frame_count}.avi", "mpeg4", range(30), {"bf": b_frame_count})
        for b_frame_count in "02"
    ]
    assert [info.is_decord_compatible for info in index_videos(paths)] == [True, False]


def test_index_is_rebuilt_for_a_modified_file(tmp_path):
    for frame_count in (10, 20):
        assert (
            count_frames(encode_video(tmp_path / "a.mp4", "libx264", range(frame_count)))
            == frame_count
        )


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.mkv", "libx264")])
def test_count_frames_rejects_a_truncated_file(tmp_path, name, codec):
    content = encode_video(tmp_path / name, codec, range(400)).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(TwoviewError, match=name):
        count_frames(tmp_path / name)


def test_decoder_timeout_error_contains_file_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOVIEW_STALL_SECONDS", "0.3")
    os.mkfifo(tmp_path / "blocked.mp4")
    with pytest.raises(TwoviewError, match="blocked.mp4: the decoder timed out"):
        count_frames(tmp_path / "blocked.mp4")


def test_count_frames_rejects_frames_above_max_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    write_video(tmp_path / "big.mp4", [render_frame_id(0)])
    with pytest.raises(TwoviewError, match="big.mp4: .*limit"):
        count_frames(tmp_path / "big.mp4")


def test_index_returns_equal_digests_for_copies_and_accepts_colon_in_file_name(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(encode_video(tmp_path / "a.mp4", "libx264", range(9)), "take:2.mp4")
    original_info, copy_info = index_videos([tmp_path / "a.mp4", type(tmp_path)("take:2.mp4")])
    assert original_info == copy_info


@pytest.mark.parametrize("fps", [24, 30, 60, "variable"])
def test_snippet_reader_samples_by_timestamp_at_any_frame_rate(tmp_path, fps):
    """Each frame ID is the frame's timestamp in units of 20 ms."""
    frame_durations = (
        np.random.default_rng(0).choice([10, 17, 33, 90], 900)
        if fps == "variable"
        else np.full(900, 1000 / fps)
    )
    timestamps = [
        time
        for time in np.r_[0, frame_durations.cumsum()].round().astype(int).tolist()
        if time < 12_000
    ]
    path = encode_video(
        tmp_path / "a.mkv",
        "libx264",
        timestamps,
        time_base=Fraction(1, 1000),
        frame_ids=[t // 20 for t in timestamps],
    )
    snippets = SnippetReader(path, lambda height, width: (height, width), ticks=[8], length=16)
    seconds = np.array(decode_frame_ids(np.concatenate(list(snippets)))) / 50
    assert seconds == pytest.approx((np.arange(19) + 0.5) * 0.64, abs=0.11)
    assert snippets.seconds == pytest.approx(12, abs=0.1)
