"""File permissions, an unwritable cache, an unreachable hub, fonts and telemetry."""

import errno
import io
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import FORMAT_1_DIRECTORY

from twoview.backbones import checkpoints
from twoview.core.errors import TwoviewError
from twoview.core.plots import Plot, create_panels
from twoview.data.synthetic import write_untrimmed_videos
from twoview.experiment import train
from twoview.export.bundle import export_run
from twoview.features.extraction import ExtractionPipeline
from twoview.features.extractors import FlowExtractor
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.predict import load_run
from twoview.video.index import compute_content_digest
from twoview.video.io import count_frames
from twoview.video.writing import write_video

SHORT_TRAINING = {"steps": 2, "members": 1, "calibration_folds": 0}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def video_path(tmp_path):
    write_video(tmp_path / "a.mp4", [np.zeros((48, 64, 3), np.uint8)] * 30)
    return tmp_path / "a.mp4"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
def test_run_files_have_the_permissions_of_the_umask(feature_directory, tmp_path):
    original_umask = os.umask(0o002)
    try:
        run = train("localization", feature_directory, tmp_path / "run", **SHORT_TRAINING)
    finally:
        os.umask(original_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in run.folder.glob("[!.]*.*")}
    assert "weights.safetensors" in modes
    assert modes == dict.fromkeys(modes, 0o664)


def test_unwritable_cache_is_reported_and_decoding_continues(cache_directory, video_path, capsys):
    cache_directory.write_text("a file, which not even root can use as a directory")
    assert count_frames(video_path) == 30
    assert "TWOVIEW_CACHE" in capsys.readouterr().err
    with pytest.raises(TwoviewError, match="cache: cannot be written.*TWOVIEW_CACHE"):
        ExtractionPipeline(FlowExtractor()).extract_videos([video_path])


def test_read_only_cache_returns_cached_features(cache_directory, video_path, monkeypatch, capsys):
    pipeline = ExtractionPipeline(FlowExtractor())
    expected = pipeline.extract_videos([video_path])
    shutil.rmtree(cache_directory / "locks")
    (cache_directory / "locks").touch()
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3,
        "connect",
        lambda path, **options: connect(f"{path.as_uri()}?mode=ro", uri=True, **options),
    )
    renamed_path = video_path.rename(video_path.with_name("renamed.mp4"))
    assert pipeline.extract_videos([renamed_path]) == expected
    assert compute_content_digest(renamed_path) == expected[0].stem
    assert capsys.readouterr().err.count("readonly database") == 1


def test_full_cache_is_not_reported_as_a_video_failure(cache_directory, video_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(TwoviewError, match="No space left.*TWOVIEW_CACHE") as error:
        ExtractionPipeline(FlowExtractor()).extract_videos([video_path])
    assert str(error.value).startswith(str(cache_directory))


def test_cached_features_are_used_without_the_hub(
    cache_directory, video_path, tiny_vit_path, tmp_path, monkeypatch, capsys
):
    def raise_offline(name):
        raise TwoviewError(f"{name}: could not be downloaded from the hub.")

    data_directory = write_untrimmed_videos(tmp_path / "scenes", count=4)
    settings = SHORT_TRAINING | {"extractor": "example/encoder"}
    encoder_path = shutil.copy(tiny_vit_path, tmp_path / "model.safetensors")
    monkeypatch.setattr(checkpoints, "download_hub_model", lambda name: encoder_path)
    run = train("localization", data_directory, tmp_path / "online", **settings)
    expected = load_run(run.folder).predict(data_directory / "videos", threshold=0).table
    monkeypatch.setattr(checkpoints, "download_hub_model", raise_offline)
    prediction = load_run(run.folder).predict(data_directory / "videos", video_path, threshold=0)
    assert "Using its cached features" in capsys.readouterr().err
    pd.testing.assert_frame_equal(prediction.table, expected)
    [failure] = prediction.failures
    assert "a.mp4: has no cached features. example/encoder: could not be" in failure.error
    offline_run = train("localization", data_directory, tmp_path / "offline", **settings)
    assert offline_run.record["data"]["features"] == run.record["data"]["features"]
    with pytest.raises(TwoviewError, match="could not be downloaded"):
        export_run(run.folder)


def test_clip_directory_names_preserve_label_characters(video_path, tmp_path):
    labels = ["बैठना", "बैठाना", "坐下", "ล้ม"]
    segments = [Segment(label, 0, 0.5, 1, 0) for label in [*labels, "𠮷" * 80]]
    paths = Prediction([Timeline(video_path, 1.2, segments)]).save_clips(tmp_path / "clips")
    assert [path.parent.name for path in paths] == [*labels, "𠮷" * 60]
    assert all(path.exists() for path in paths)


def render_category(label):
    figure, [[axis]] = create_panels(1, 1, 1)
    axis.barh([label], [1])
    Plot(figure).render(io.BytesIO(), "png", dpi=50)
    return figure


def test_figure_uses_a_fallback_font_for_missing_characters():
    figure = render_category("の")  # in matplotlib's STIX fonts, and not in its default font
    with warnings.catch_warnings(record=True, action="always") as missing_glyph_warnings:
        figure.savefig(io.BytesIO())
    assert missing_glyph_warnings == []


def test_figure_warns_about_missing_glyphs(capsys):
    render_category("\U00030000\U00030001")
    assert "Install a font" in capsys.readouterr().err


TELEMETRY_PROBE = """
import os, runpy, sys

def print_setting(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.addaudithook(print_setting)
"""


def test_telemetry_is_disabled_before_onnx_runtime_is_imported(tmp_path):
    script_path = export_run(FORMAT_1_DIRECTORY / "recognition", tmp_path / "model") / "run.py"
    for statement in ("import twoview.export.graphs", f"runpy.run_path({str(script_path)!r})"):
        output = subprocess.check_output([sys.executable, "-c", TELEMETRY_PROBE + statement])
        assert output.strip() == b"1"
