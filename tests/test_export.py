"""An exported `run.py` and `predict` agree at every precision, and reject the same inputs."""

import json
import shutil
import subprocess
import sys

import av
import numpy as np
import pandas as pd
import pytest
from conftest import FORMAT_1_DIRECTORY, download_model_or_skip

from twoview.core.devices import select_device
from twoview.core.storage import read_json, write_json
from twoview.experiment import train
from twoview.export.bundle import export_run
from twoview.features.extraction import ExtractionPipeline, create_run_pipeline, extract
from twoview.features.extractors import load_extractor
from twoview.features.store import read_feature_metadata
from twoview.localization.inference import LocalizationPredictor
from twoview.predict import Predictor, load_run
from twoview.training.run import open_run

FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")
ENCODER_PATH = str(FORMAT_2_DIRECTORY / "dinov2")
SCENE_PATH = FORMAT_1_DIRECTORY.with_name("format-1-recipes") / "scene.mp4"


def run_script(export_directory, *paths):
    result = subprocess.run(
        [sys.executable, export_directory / "run.py", *paths], capture_output=True, text=True
    )
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def test_int8_run_detects_the_same_segments_in_fp32_and_exported(shared_directory, tmp_path):
    download_model_or_skip("facebook/dinov2-small")
    events = pd.read_csv(shared_directory / "room/events.csv").drop(columns="group")
    names = events["video"].unique()[:2]
    (tmp_path / "data/videos").mkdir(parents=True)
    for name in names:
        shutil.copy(shared_directory / "room" / name, tmp_path / "data" / name)
    events[events["video"].isin(names)].to_csv(tmp_path / "data/events.csv", index=False)
    settings = {"steps": 200, "calibration_folds": 0, "test_share": 0, "device": "cpu"}
    run = train("localization", tmp_path / "data", tmp_path / "run", **settings)
    assert run.record["data"]["features"]["precision"] == "int8"
    video_path = shared_directory / "room" / names[0]
    tables = []
    for precision in ("auto", "fp32"):
        predictor = Predictor(run, LocalizationPredictor(run, select_device("cpu", precision)))
        [result] = json.loads(predictor.predict(video_path).to_json())
        tables.append(pd.DataFrame(result["segments"]))
    int8_table, fp32_table = tables
    [result] = run_script(export_run(run.folder), video_path)
    exported_table = pd.DataFrame(result["segments"])
    assert len(exported_table)
    columns = exported_table.columns
    pd.testing.assert_frame_equal(exported_table, fp32_table[columns], atol=0.005, rtol=0)
    pd.testing.assert_frame_equal(exported_table, int8_table[columns], atol=0.005, rtol=0)


@pytest.mark.parametrize(
    ("directory_name", "name"),
    [("format-3-detector", "detector"), ("format-4", "detector"), ("format-4", "dense")],
)
def test_stored_detector_and_its_export_reproduce_its_predictions(directory_name, name, tmp_path):
    directory = FORMAT_1_DIRECTORY.with_name(directory_name)
    expected = pd.DataFrame(read_json(directory / "expected.json")[name])
    prediction = load_run(directory / name, "cpu").predict(directory / "features.npy")
    pd.testing.assert_frame_equal(prediction.table[expected.columns], expected, atol=0.005, rtol=0)

    [result] = run_script(
        export_run(directory / name, tmp_path / "model"), directory / "features.npy"
    )
    exported_table = pd.DataFrame(result["segments"]).rename(columns={"score": "confidence"})
    pd.testing.assert_frame_equal(
        exported_table, expected[exported_table.columns], atol=0.005, rtol=0
    )
    assert result.get("familiarity") == pytest.approx(prediction.results[0].familiarity, abs=0.005)


@pytest.fixture
def quantize_small_encoders(monkeypatch):
    monkeypatch.setattr("twoview.backbones.engine._INT8_PARAMETER_COUNTS", range(10**9))


def test_feature_cache_has_an_entry_for_each_precision(quantize_small_encoders):
    paths = []
    for precision in ("auto", "fp32"):
        extractor = load_extractor(ENCODER_PATH, select_device("cpu", precision))
        paths += ExtractionPipeline(extractor).extract_videos([SCENE_PATH])
    assert [read_feature_metadata(path)["precision"] for path in paths] == ["int8", "fp32"]
    assert not np.array_equal(*map(np.load, paths))


@pytest.mark.parametrize("device_precision", ["auto", "fp32"])
@pytest.mark.parametrize(
    ("recorded", "setting", "hardware", "expected"),
    [
        ("int8", "fp32", "NVIDIA H100, bf16", "int8"),
        ("fp32", "auto", "AMD EPYC, 1 thread, fp32", "fp32"),
        (None, "auto", "AMD EPYC, 1 thread, fp32", "int8"),
        (None, "fp32", "AMD EPYC, 1 thread, fp32", "fp32"),
    ],
)
def test_run_pipeline_uses_the_precision_of_training(
    quantize_small_encoders, tmp_path, device_precision, recorded, setting, hardware, expected
):
    directory = shutil.copytree(FORMAT_2_DIRECTORY / "localization", tmp_path / "run")
    record = read_json(directory / "run.json") | {"hardware": hardware}
    record["settings"]["precision"] = setting
    record["data"]["features"] |= {"precision": recorded} if recorded else {}
    device_config = select_device("cpu", device_precision)
    record["data"]["features"]["extractor"] = load_extractor(ENCODER_PATH, device_config).identity
    write_json(directory / "run.json", record)
    pipeline = create_run_pipeline(open_run(directory), device_config, ENCODER_PATH)
    assert pipeline.extractor.precision == expected


def test_extract_keeps_the_precision_of_existing_features(quantize_small_encoders, tmp_path):
    extractor = load_extractor(ENCODER_PATH, select_device("cpu", "fp32"))
    ExtractionPipeline(extractor).extract_videos([SCENE_PATH], {SCENE_PATH: tmp_path / "old.npy"})
    [path] = extract(SCENE_PATH, tmp_path, ENCODER_PATH, device="cpu")
    assert read_feature_metadata(path)["precision"] == "fp32"


def write_truncated_video(path):
    """Write the first 60% of a video whose header is at the start of the file."""
    with (
        av.open(SCENE_PATH) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    return path


def assert_same_errors(run_directory, export_directory, expected_errors, **overrides):
    export_run(run_directory, export_directory, **overrides)
    script_results = run_script(export_directory, *expected_errors)
    results = load_run(run_directory, "cpu", **overrides).predict_each(*expected_errors).results
    for expected, result, script_result in zip(
        expected_errors.values(), results, script_results, strict=True
    ):
        assert expected in result.error
        assert script_result["error"] == result.error.replace(str(run_directory), "RUN")


def test_localization_script_rejects_the_inputs_that_predict_rejects(tmp_path):
    run_directory = shutil.copytree(FORMAT_2_DIRECTORY / "localization", tmp_path / "run")
    record = read_json(run_directory / "run.json")
    record["data"]["features"]["precision"] = "fp32"
    write_json(run_directory / "run.json", record)
    rows = np.load(FORMAT_2_DIRECTORY / "scene.npy")
    metadata = read_json(FORMAT_2_DIRECTORY / "scene.json")
    nan_rows = rows.copy()
    nan_rows[3, 0] = np.nan
    cases = {
        "snippet_seconds is 0.08": (rows, {"snippet_seconds": 0.08}),
        "extractor is flow-2:0": (rows, {"extractor": "flow-2:0"}),
        "precision is int8, not fp32": (rows, {"precision": "int8"}),
        "newer twoview": (rows, {"twoview_features": 99}),
        "width is 5": (rows[:, :5], {}),
        "snippet 3 contains NaN": (nan_rows, {}),
        "the array is empty": (rows[:0], {}),
        "not a 2-D numeric array": (rows[0], {}),
    }
    expected_errors = {write_truncated_video(tmp_path / "truncated.mp4"): "is truncated"}
    for index, (message, (values, changes)) in enumerate(cases.items()):
        np.save(tmp_path / f"{index}.npy", values)
        write_json(tmp_path / f"{index}.json", metadata | changes)
        expected_errors[tmp_path / f"{index}.npy"] = message
    for name, message in (("text.mp4", "as a video"), ("text.npy", "as a NumPy array")):
        (tmp_path / name).write_text("text")
        expected_errors[tmp_path / name] = message
    assert_same_errors(run_directory, tmp_path / "model", expected_errors, extractor=ENCODER_PATH)


def test_recognition_script_rejects_the_videos_that_predict_rejects(tmp_path):
    (tmp_path / "text.mp4").write_text("text")
    expected_errors = {
        write_truncated_video(tmp_path / "truncated.mp4"): "is truncated",
        tmp_path / "text.mp4": "as a video",
    }
    assert_same_errors(FORMAT_1_DIRECTORY / "recognition", tmp_path / "model", expected_errors)
