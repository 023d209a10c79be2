"""Backward compatibility: files stored by any release must load and give the same predictions."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import FORMAT_1_DIRECTORY, download_model_or_skip, run_cli
from review_helpers import list_video_events

from twoview.core.errors import TwoviewError
from twoview.core.storage import read_json
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.data.held_out import create_ground_truth
from twoview.experiment import train
from twoview.features.extraction import extract
from twoview.features.store import read_feature_metadata
from twoview.predict import load_run
from twoview.presets import create_config
from twoview.training.run import RUN_FORMAT, check_same_settings, open_run

FORMAT_1_RECIPES_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-1-recipes")
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")
VIT_PATH = str(FORMAT_1_RECIPES_DIRECTORY / "vit.safetensors")


@pytest.fixture
def force_fp32(monkeypatch):
    """Select fp32, the precision at which the expected predictions were stored."""
    monkeypatch.setattr("twoview.core.devices._select_fastest_dtype", lambda device: torch.float32)


def test_format_1_paper_runs_predict_and_report(tmp_path):
    for task, name in (("recognition", "clip.mp4"), ("localization", "features.npy")):
        table = (
            load_run(FORMAT_1_DIRECTORY / task, device="cpu")
            .predict(FORMAT_1_DIRECTORY / name)
            .table
        )
        expected = read_json(FORMAT_1_DIRECTORY / "expected.json")[task]
        assert table["label"].tolist() == expected["label"]
        assert table["confidence"].tolist() == pytest.approx(expected["confidence"], abs=0.05)
    run_cli("report", FORMAT_1_DIRECTORY, "--out", tmp_path)
    assert "generated data" in (tmp_path / "localization/table1_comparison.md").read_text()
    assert {path.name for path in tmp_path.glob("recognition/*5*")} == {
        *(f"table5_accuracy.{suffix}" for suffix in ("csv", "md", "tex")),
        *(f"figure5_motion.{suffix}" for suffix in ("csv", "pdf", "png")),
    }


@pytest.mark.parametrize(
    ("task", "name"),
    [("recognition", "clip.mp4"), ("localization", "scene.npy"), ("localization", "scene.mp4")],
)
def test_format_1_recipe_runs_reproduce_their_predictions(task, name, force_fp32):
    extractor = VIT_PATH if task == "localization" else None
    table = (
        load_run(FORMAT_1_RECIPES_DIRECTORY / task, "cpu", extractor=extractor)
        .predict(FORMAT_1_RECIPES_DIRECTORY / name)
        .table
    )
    expected = pd.DataFrame(read_json(FORMAT_1_RECIPES_DIRECTORY / "expected.json")[task])
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=0.02)


@pytest.mark.parametrize(
    ("name", "input_path"),
    [
        ("recognition", FORMAT_1_RECIPES_DIRECTORY / "clip.mp4"),
        ("videomae", FORMAT_1_RECIPES_DIRECTORY / "clip.mp4"),
        ("localization", FORMAT_1_RECIPES_DIRECTORY / "scene.mp4"),
        ("localization", FORMAT_2_DIRECTORY / "scene.npy"),
    ],
)
def test_format_2_runs_reproduce_their_predictions(name, input_path, force_fp32):
    extractor = str(FORMAT_2_DIRECTORY / "dinov2") if name == "localization" else None
    table = (
        load_run(FORMAT_2_DIRECTORY / name, "cpu", extractor=extractor).predict(input_path).table
    )
    expected = pd.DataFrame(read_json(FORMAT_2_DIRECTORY / "expected.json")[name])
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=0.002)


@pytest.mark.parametrize(("version", "name"), [(2, "hmha"), (2, "cross-modal"), (3, "projected")])
def test_stored_guef_runs_reproduce_their_predictions_and_detections(
    version, name, feature_directory, force_fp32
):
    directory = FORMAT_1_DIRECTORY.with_name(f"format-{version}-guef")
    predictor = load_run(directory / name, "cpu")
    table = predictor.predict(directory / "features.npy").table
    expected = pd.DataFrame(read_json(directory / "expected.json")[name])
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=0.002)
    assert predictor.evaluate(feature_directory).metrics["map"] == pytest.approx(
        predictor.run.metrics["map"]
    )


def test_run_trained_on_int8_features_reproduces_its_predictions():
    download_model_or_skip("facebook/dinov2-small")
    directory = FORMAT_1_DIRECTORY.with_name("format-2-int8")
    table = (
        load_run(directory / "localization", "cpu")
        .predict(FORMAT_1_RECIPES_DIRECTORY / "scene.mp4")
        .table
    )
    expected = pd.DataFrame(read_json(directory / "expected.json"))
    # int8 kernels round differently on different processors.
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=0.15)


@pytest.mark.parametrize("tool", ["review-page", "boris", "elan", "label-studio"])
def test_stored_corrections_load_expected_annotations(tool, tmp_path):
    directory = FORMAT_1_DIRECTORY.with_name("format-2-corrections")
    data_directory = tmp_path / "data"
    shutil.copytree(directory / tool, data_directory / "corrections")
    for name in ("a.mp4", "labels.csv"):
        shutil.copy(directory / name, data_directory)
    annotations = discover_annotations(data_directory, list(list_files(data_directory)))
    segments = annotations.segments[["label", "start", "end"]].to_numpy().tolist()
    ignored_ranges = annotations.ignored_ranges["a.mp4"].clip(max=10).tolist()
    expected = read_json(directory / "expected.json")[tool]
    assert {"segments": sorted(segments), "ignored_ranges": ignored_ranges} == expected


def test_stored_review_applies_each_decision_to_its_renamed_video(tmp_path):
    """The review page saved this file in Chromium."""
    directory = shutil.copytree(FORMAT_1_DIRECTORY.with_name("format-3-review"), tmp_path / "data")
    (directory / "a.mp4").rename(directory / "b.mp4")
    table_path = directory / "labels.csv"
    table_path.write_text(table_path.read_text().replace("a.mp4", "b.mp4"))
    annotations = discover_annotations(directory, list(list_files(directory)))
    expected = [("fall", 1, 3), ("fall", 5, 7), ("fall", 20, 22), ("sit", 32, 34), ("sit", 50, 51)]
    assert list_video_events(annotations, "b.mp4") == expected
    expected_ranges = [[12, 20], [22, 26], [28, 32], [34, 50], [51, np.inf]]
    assert annotations.ignored_ranges["b.mp4"].tolist() == expected_ranges
    assert list_video_events(create_ground_truth(annotations), "b.mp4") == expected[:2]


def test_format_1_recipe_runs_generate_a_report(tmp_path):
    run_cli("report", FORMAT_1_RECIPES_DIRECTORY, "--out", tmp_path)
    assert "Average mAP 28.8" in (tmp_path / "localization/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "recognition/confusions.png").exists()


def test_earlier_detector_is_rejected_for_fine_tuning_with_working_advice(
    feature_directory, tmp_path
):
    run_directory = str(FORMAT_1_DIRECTORY.with_name("format-3-detector") / "detector")
    with pytest.raises(TwoviewError, match="Replace the setting with after="):
        train("localization", feature_directory, tmp_path / "a", weights=run_directory)
    settings = {"steps": 2, "calibration_folds": 0, "after": run_directory}
    assert train("localization", feature_directory, tmp_path / "b", **settings).is_finished


def test_check_same_settings_accepts_the_original_format_1_settings():
    run = open_run(FORMAT_1_DIRECTORY / "localization")
    settings = {"refine": True, "steps": 250, "snippets": 32, "lr": 2e-3}
    settings |= {
        "max_stream_dim": 0,
        "protocol": "seconds",
        "postprocessing": "delu",
    }  # see CHANGELOG
    check_same_settings(run, create_config("guef-small", **settings))
    with pytest.raises(TwoviewError, match="model: stored streams"):
        check_same_settings(
            open_run(FORMAT_1_RECIPES_DIRECTORY / "localization"), create_config("localization")
        )


@pytest.mark.parametrize(
    ("directory", "encoder", "motion"),
    [
        (FORMAT_1_RECIPES_DIRECTORY, VIT_PATH, "picture"),
        (FORMAT_2_DIRECTORY, FORMAT_2_DIRECTORY / "dinov2", "auto"),
    ],
)
def test_extract_into_stored_features_uses_their_extractor_version(
    tmp_path, directory, encoder, motion
):
    for suffix in ("npy", "json"):
        shutil.copy(directory / f"scene.{suffix}", tmp_path / f"old.{suffix}")
    [feature_path] = extract(
        FORMAT_1_RECIPES_DIRECTORY / "scene.mp4", tmp_path, str(encoder), motion=motion
    )
    assert np.allclose(np.load(feature_path), np.load(directory / "scene.npy"), atol=0.1)
    assert (
        read_feature_metadata(feature_path)["extractor"]
        == read_feature_metadata(directory / "scene.npy")["extractor"]
    )


def test_stored_run_error_suggests_option_for_compatible_features(tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_2_DIRECTORY)  # the run stores its extractor as a relative path
    [current_features] = extract(
        FORMAT_1_RECIPES_DIRECTORY / "scene.mp4", tmp_path / "new", "dinov2"
    )
    with pytest.raises(TwoviewError, match="--extractor localization"):
        load_run("localization").predict(current_features)
    [legacy_features] = extract(
        FORMAT_1_RECIPES_DIRECTORY / "scene.mp4", tmp_path / "old", "localization"
    )
    assert len(load_run("localization").predict(legacy_features).table) == 3


def test_open_run_rejects_a_newer_format(tmp_path):
    (tmp_path / "run.json").write_text(f'{{"format": {RUN_FORMAT + 1}}}')
    with pytest.raises(TwoviewError, match="newer twoview"):
        open_run(tmp_path)
