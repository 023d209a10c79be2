"""tIoU thresholds and per-video feature rates, from training to reports and predictions."""

import json
import subprocess
import sys

import numpy as np
import pytest
from conftest import run_cli
from hypothesis import given
from hypothesis import strategies as st

from twoview.core.errors import TwoviewError
from twoview.core.thresholds import format_thresholds, parse_thresholds
from twoview.evaluation.detection_results import DetectionResults
from twoview.experiment import train
from twoview.export.bundle import export_run
from twoview.predict import load_run
from twoview.presets import create_config
from twoview.workflows.active_learning import suggest_annotations
from twoview.workflows.sweeps import create_sweep
from twoview.workflows.validation import InspectionSettings, validate_dataset

SHORT_TRAINING = {"steps": 2, "evaluations": 1}
DETECTOR_TRAINING = {"steps": 150, "evaluations": 1, "calibration_folds": 0, "members": 1}


@given(st.sets(st.integers(1, 100), min_size=1))
def test_thresholds_round_trip_through_format_and_parse(percentages):
    thresholds = tuple(percentage / 100 for percentage in sorted(percentages))
    assert parse_thresholds(format_thresholds(thresholds)) == thresholds


@pytest.mark.parametrize(
    "text",
    ["", "0.3:0.7", "0.3:0:0.7", "0.7:0.1:0.3", "0.3:0.25:0.7", "0:0.5:1", "50", "nan", "nan:1:1"],
)
def test_invalid_thresholds_are_rejected_with_the_setting_name(text):
    with pytest.raises(TwoviewError, match=r"^Setting tiou=.*start:step:end"):
        create_config("localization", tiou=text)


def test_equivalent_threshold_strings_normalize_to_one_config_and_sweep_value(tmp_path):
    expected = create_config("guef-small", tiou="0.3:0.1:0.5")
    assert create_config("guef-small", tiou=[0.5, 0.4, 0.3]) == expected
    [experiment] = create_sweep(
        "guef-small", tmp_path, tmp_path, {"tiou": "0.3,0.4,0.5", "seed": "0"}
    )
    assert experiment.config == expected


def test_tiou_setting_applies_to_log_metrics_evaluation_and_tables(feature_directory, tmp_path):
    run_directory = tmp_path / "run"
    settings = ["tiou=0.5:0.05:0.95", "steps=100", "lr=2e-3", "snippets=32", "evaluations=1"]
    run_cli("train", "guef-small", "--data", feature_directory, "--out", run_directory, *settings)
    predictor = load_run(run_directory)
    metrics = predictor.run.metrics
    assert list(metrics["map"]) == [str(percentage / 100) for percentage in range(50, 100, 5)]
    assert metrics["map_avg"] > 0
    assert predictor.run.table("log")["test_map_avg"].item() == pytest.approx(metrics["map_avg"])
    assert DetectionResults.from_run(predictor.run).score.map_avg == pytest.approx(
        metrics["map_avg"]
    )
    assert predictor.evaluate(feature_directory).metrics["map"] == pytest.approx(metrics["map"])
    assert list(predictor.evaluate(feature_directory, tiou=0.1).metrics["map"]) == ["0.1"]

    files = ["--ground-truth", feature_directory / "gt.json", "--predictions"]
    scored = run_cli(
        "score",
        *files,
        run_directory / "detections.json",
        "--tiou",
        "0.5:0.05:0.95",
        "--protocol",
        "snippets",
    )
    assert f"{metrics['map_avg']:.2f}" in scored


def test_evaluate_applies_another_postprocessing_to_the_stored_weights(feature_directory, tmp_path):
    settings = {"steps": 60, "lr": 2e-3, "snippets": 32, "evaluations": 1}
    default_run = train("guef-small", feature_directory, tmp_path / "default", **settings)
    delu_run = train(
        "guef-small", feature_directory, tmp_path / "delu", postprocessing="delu", **settings
    )
    evaluation = load_run(default_run.folder).evaluate(feature_directory, postprocessing="delu")
    assert evaluation.metrics["map"] == pytest.approx(delu_run.metrics["map"])
    assert default_run.metrics["map"] != delu_run.metrics["map"]


def write_variable_rate_dataset(directory, feature_rate):
    """Write 16 videos, each with one event near its end, where a wrong rate shifts it most."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    database = {}
    for index in range(16):
        fps = (30, 30, 20)[index % 3]
        duration = 40 + 3 * index
        row_count = 100 if feature_rate == "duration" else duration * fps // 16
        row_seconds = duration / 100 if feature_rate == "duration" else 16 / fps
        start = duration - 14 - rng.integers(5)
        row_centers = (np.arange(row_count) + 0.5) * row_seconds
        values = rng.normal(0, 0.1, (row_count, 8))
        values[(start < row_centers) & (row_centers < start + 8), index % 2 :: 2] += 1
        np.save(directory / f"video_{index}.npy", values)
        database[f"video_{index}"] = {
            "subset": "test" if index >= 10 else "train",
            "duration": duration,
            "fps": fps,
            "annotations": [{"label": "ab"[index % 2], "segment": [int(start), int(start) + 8]}],
        }
    (directory / "gt.json").write_text(json.dumps({"database": database}))
    return database


@pytest.mark.parametrize("feature_rate", ["fps", "duration"])
def test_variable_feature_rate_yields_correct_timestamps_in_every_interface(tmp_path, feature_rate):
    data_directory = tmp_path / "data"
    entry = write_variable_rate_dataset(data_directory, feature_rate)["video_11"]
    expected_segment = pytest.approx(entry["annotations"][0]["segment"], abs=1.2)
    assert validate_dataset(data_directory) == []

    run = train("localization", data_directory, tmp_path / "run", **DETECTOR_TRAINING)
    assert run.record["data"]["features"]["variable_rate"]["source"] == feature_rate
    assert run.metrics["map"]["0.7"] > 90
    predictor = load_run(run.folder)
    assert predictor.evaluate(data_directory).metrics["map"] == pytest.approx(run.metrics["map"])
    table = predictor.predict(data_directory / "video_11.npy").table
    assert table[["start", "end"]].to_numpy().ravel().tolist() == expected_segment

    new_file = tmp_path / "new/video.npy"
    new_file.parent.mkdir()
    np.save(new_file, np.load(data_directory / "video_11.npy") + 1e-3)
    with pytest.raises(TwoviewError, match=f"video.npy: .* each video's {feature_rate}"):
        predictor.predict(new_file)
    new_file.with_suffix(".json").write_text(json.dumps({feature_rate: entry[feature_rate]}))
    table = predictor.predict(new_file).table
    assert table[["start", "end"]].to_numpy().ravel().tolist() == expected_segment
    suggestions = suggest_annotations(new_file.parent, run.folder)
    assert suggestions.prediction.results[0].seconds == pytest.approx(entry["duration"], abs=1)

    script = export_run(run.folder) / "run.py"
    [result] = json.loads(subprocess.check_output([sys.executable, script, new_file]))
    [segment] = result["segments"]
    assert [segment["start"], segment["end"]] == expected_segment


@pytest.mark.parametrize(
    ("feature_rate", "settings", "message"),
    [
        ("fps", {"feature_rate": "fixed"}, "would need snippet_seconds"),
        ("fps", {"snippet_seconds": 0.2}, "would need snippet_seconds"),
        ("fps", {"feature_rate": "fps", "snippet_seconds": 0.55}, "integer number of frames"),
        ("duration", {"snippet_seconds": 0.5}, "would need snippet_seconds"),
        ("duration", {"feature_rate": "duration", "snippet_seconds": 0.5}, "does not apply"),
    ],
)
def test_contradictory_rate_settings_are_rejected(tmp_path, feature_rate, settings, message):
    write_variable_rate_dataset(tmp_path / "data", feature_rate)
    with pytest.raises(TwoviewError, match=message):
        train("guef-small", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING | settings)


def test_zero_padded_features_are_not_detected_as_rescaled(tmp_path):
    write_variable_rate_dataset(tmp_path / "data", "duration")
    np.save(tmp_path / "data/video_0.npy", np.pad(np.ones((60, 8)), ((0, 40), (0, 0))))
    assert "would need snippet_seconds" in "".join(validate_dataset(tmp_path / "data"))


def test_feature_rate_fps_rejects_videos_without_fps(tmp_path):
    database = write_variable_rate_dataset(tmp_path / "data", "fps")
    del database["video_3"]["fps"]
    (tmp_path / "data/gt.json").write_text(json.dumps({"database": database}))
    with pytest.raises(TwoviewError, match="have none:\n  video_3$"):
        validate_dataset(tmp_path / "data", InspectionSettings(feature_rate="fps"))
