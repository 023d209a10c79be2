"""The `recognition` preset: OOD rejection, timelines, in-memory frames and unlabeled clips."""

import json
import shutil

import numpy as np
import pytest
from conftest import FORMAT_1_DIRECTORY, run_cli
from safetensors.torch import load_file

from twoview.core.errors import TwoviewError
from twoview.data.synthetic import write_clips
from twoview.experiment import train
from twoview.features.extraction import extract
from twoview.predict import load_run
from twoview.video.io import count_frames, read_frames
from twoview.video.writing import write_video

SMALL_MODEL = {"weights": "random", "size": 64}


def read_all_frames(path):
    return read_frames(path, range(count_frames(path)))


@pytest.fixture(scope="module")
def probe_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe")
    return train(
        "recognition",
        write_clips(directory / "clips", per_class=20),
        directory / "run",
        **SMALL_MODEL,
    )


@pytest.fixture(scope="module")
def unseen_clip_directory(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("new"), per_class=5, seed=1)


def test_out_of_distribution_clip_has_null_label_unless_threshold_is_zero(
    probe_run, unseen_clip_directory, tmp_path
):
    noise = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
    write_video(tmp_path / "noise.mp4", noise)
    write_video(tmp_path / "black.mp4", 0 * noise)
    default_results, zero_threshold_results = (
        json.loads(run_cli("predict", probe_run.folder, tmp_path, "--json", *arguments))
        for arguments in ((), ("--threshold", 0))
    )
    assert [result["label"] for result in default_results] == [None, None]
    assert all(result["label"] for result in zero_threshold_results)
    metrics = load_run(probe_run.folder).evaluate(unseen_clip_directory).metrics
    assert metrics["answered"] >= 80
    assert metrics["top1"] >= 80
    assert len(load_run(probe_run.folder).predict(tmp_path).save(tmp_path / "out")) >= 2


def test_predict_rejects_a_threshold_without_ood_statistics():
    with pytest.raises(TwoviewError, match="no out-of-distribution calibration"):
        load_run(FORMAT_1_DIRECTORY / "recognition").predict(
            FORMAT_1_DIRECTORY / "clip.mp4", threshold=0.1
        )


def test_predict_returns_equal_results_for_paths_and_frame_arrays(probe_run, unseen_clip_directory):
    predictor = load_run(probe_run.folder)
    paths = sorted(unseen_clip_directory.glob("*/*_00.mp4"))
    expected = predictor.predict(*paths).table
    frames = list(map(read_all_frames, paths))
    for inputs in (paths, frames, [list(clip_frames) for clip_frames in frames]):
        table = predictor.predict(inputs).table
        assert table["confidence"].tolist() == pytest.approx(
            expected["confidence"].tolist(), abs=0.02
        )
    with pytest.raises(TwoviewError, match="uint8 RGB"):
        predictor.predict(frames[0] / 255)


def test_predict_returns_a_timeline_for_a_long_video(probe_run, unseen_clip_directory, tmp_path):
    sway, bounce = (
        read_all_frames(unseen_clip_directory / f"{name}/{name}_00.mp4")
        for name in ("sway", "bounce")
    )
    frame_sequences = [sway, sway[::-1], sway, *[0 * sway] * 3, bounce, bounce[::-1], bounce]
    path = tmp_path / "long.mp4"
    write_video(path, np.concatenate(frame_sequences))
    prediction = load_run(probe_run.folder).predict(path)
    section_seconds = 3 * len(sway) / 25
    table = prediction.table

    def get_active_labels(seconds):
        return table[(table["start"] <= seconds) & (seconds < table["end"])]["label"].tolist()

    assert [get_active_labels(section_seconds * position) for position in (0.1, 1.5, 2.2)] == [
        ["sway"],
        [],
        ["bounce"],
    ]
    assert {".vtt", ".html", ".csv"} <= {file.suffix for file in prediction.save(tmp_path / "out")}
    assert "start" not in load_run(probe_run.folder).predict(path, timeline=False).table


def test_unlabeled_clips_affect_training_and_are_not_scored(
    clip_directory, unseen_clip_directory, tmp_path
):
    data_directory = shutil.copytree(clip_directory, tmp_path / "data")
    (data_directory / "unlabelled").mkdir()
    for index, path in enumerate(unseen_clip_directory.glob("*/*.mp4")):
        shutil.copy(path, data_directory / "unlabelled" / f"{index}.mp4")
    semi_supervised_run, supervised_run = (
        train("recognition", data_directory, tmp_path / mode, unlabelled=mode, **SMALL_MODEL)
        for mode in ("listed", "none")
    )
    assert semi_supervised_run.record["data"]["unlabelled"] > 10
    assert len(semi_supervised_run.record["classes"]) == 3
    assert semi_supervised_run.metrics["videos"] == supervised_run.metrics["videos"]
    assert not load_file(semi_supervised_run.weights)["head.weight"].equal(
        load_file(supervised_run.weights)["head.weight"]
    )


def test_distributed_encoding_matches_one_process(clip_directory, tmp_path, monkeypatch):
    reference_run = train(
        "recognition", clip_directory, tmp_path / "single", device="cpu", **SMALL_MODEL
    )
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))
    distributed_run = train(
        "recognition",
        clip_directory,
        tmp_path / "distributed",
        processes=2,
        device="cpu",
        **SMALL_MODEL,
    )
    actual, expected = (
        run.read_arrays("predictions")["logits_views"] for run in (distributed_run, reference_run)
    )
    assert np.allclose(actual, expected, atol=0.02)
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 18


def test_extract_accepts_a_recognition_run_as_the_extractor(
    probe_run, unseen_clip_directory, tmp_path
):
    [path] = extract(unseen_clip_directory / "sway/sway_00.mp4", tmp_path, str(probe_run.folder))
    assert np.load(path).shape[1] == 4 * 64
    assert np.load(path).std(0).any()
