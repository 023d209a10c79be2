"""Localization training, prediction and feature extraction, end to end."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import run_cli
from safetensors.torch import load_file

from benchmarks.thumos14 import LAYOUTS, write_dataset
from twoview.backbones.checkpoints import write_weights_file
from twoview.backbones.i3d import I3D
from twoview.backbones.vit import ViT
from twoview.core.errors import TwoviewError
from twoview.data.formats.activitynet import read_annotations
from twoview.data.synthetic import write_untrimmed_videos
from twoview.experiment import train
from twoview.features.extraction import extract
from twoview.predict import load_run
from twoview.training.run import open_run
from twoview.video.writing import write_video

SHORT_TRAINING = {"steps": 4, "evaluations": 1}


@pytest.fixture
def dataset_copy(feature_directory, tmp_path):
    return shutil.copytree(feature_directory, tmp_path / "data")


def edit_ground_truth(directory, edit_database):
    document = json.loads((directory / "gt.json").read_text())
    edit_database(document["database"])
    (directory / "gt.json").write_text(json.dumps(document))


def test_localization_cli_trains_scores_and_predicts_from_features(feature_directory, tmp_path):
    assert "generated data" in run_cli(
        "train", "localization", "--data", feature_directory, "--out", tmp_path, "steps=60"
    )
    run = open_run(tmp_path)
    assert run.metrics["map_avg"] > 70
    file_arguments = [
        "--ground-truth",
        feature_directory / "gt.json",
        "--predictions",
        tmp_path / "detections.json",
    ]
    assert json.loads(run_cli("score", *file_arguments, "--json"))["map_avg"] == pytest.approx(
        run.metrics["map_avg"]
    )
    [result] = json.loads(
        run_cli("predict", tmp_path, feature_directory / "scene_03.npy", "--json")
    )
    expected_segments = read_annotations(feature_directory / "gt.json").segments.query(
        "video == 'scene_03'"
    )
    assert [s["label"] for s in result["segments"]] == expected_segments["label"].tolist()
    assert np.allclose(
        [[s["start"], s["end"]] for s in result["segments"]],
        expected_segments[["start", "end"]],
        atol=2 * 0.64,
    )


@pytest.mark.parametrize(("hmha", "guef"), [(True, True), (False, False)])
def test_guef_training_reaches_50_map(feature_directory, tmp_path, hmha, guef):
    run = train(
        "guef-small",
        feature_directory,
        tmp_path,
        hmha=hmha,
        guef=guef,
        steps=250,
        lr=2e-3,
        snippets=32,
        evaluations=1,
    )
    assert run.metrics["map_avg"] > 50
    assert ("evidential" in run.table("log")) == guef


@pytest.mark.parametrize("preset", ["guef-small", "localization"])
def test_video_level_supervision_ignores_segment_times(
    feature_directory, dataset_copy, tmp_path, preset
):
    def remove_times(database):
        for annotation in (
            annotation for video in database.values() for annotation in video["annotations"]
        ):
            del annotation["segment"]

    edit_ground_truth(dataset_copy, remove_times)
    segment_run, video_level_run = (
        train(preset, data_directory, tmp_path / name, supervision="videos", **SHORT_TRAINING)
        for name, data_directory in (("a", feature_directory), ("b", dataset_copy))
    )
    torch.testing.assert_close(
        load_file(segment_run.weights), load_file(video_level_run.weights), atol=0, rtol=0
    )
    assert video_level_run.metrics["map_avg"] is None
    assert segment_run.metrics["calibration"] == video_level_run.metrics["calibration"]


def test_train_reports_every_invalid_feature_file(dataset_copy, tmp_path):
    arrays = [np.load(dataset_copy / f"scene_0{i}.npy") for i in range(4)]
    arrays[0][5, 3] = np.nan
    for i, invalid_array in enumerate(
        [arrays[0], arrays[1][:, :-2], arrays[2].repeat(2, 0), arrays[3][0]]
    ):
        np.save(dataset_copy / f"scene_0{i}.npy", invalid_array)
    with pytest.raises(TwoviewError) as error:
        train("guef-small", dataset_copy, tmp_path / "run", **SHORT_TRAINING)
    for message in (
        "00.npy: snippet 5 contains NaN",
        "01.npy: width is 30, not 32",
        "snippet_seconds=0.3",
        "03.npy: is not a 2-D numeric array",
    ):
        assert message in str(error.value)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "guef"},
        {"model": "guef", "refine": True},
        {"validation_share": 0.2},
        {"supervision": "videos"},
        {"supervision": "clicks"},
    ],
)
def test_train_accepts_single_snippet_and_empty_videos(dataset_copy, tmp_path, settings):
    def add_edge_cases(database):
        for name in ("scene_02", "scene_03"):
            database[name] |= {
                "duration": 0.5,
                "annotations": [{"label": "sway", "segment": [0, 0.5]}],
            }
            np.save(dataset_copy / name, np.ones((1, 32)))
        for name in ("scene_06", "scene_07"):
            database[name]["annotations"] = []

    edit_ground_truth(dataset_copy, add_edge_cases)
    run = train("localization", dataset_copy, tmp_path / "run", **SHORT_TRAINING | settings)
    assert run.metrics["videos"] == 6
    assert run.table("log")["loss"].notna().all()
    assert len(load_run(run.folder).predict(dataset_copy).results) == 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_train_reads_each_thumos14_layout_with_the_real_annotations(
    shared_directory, tmp_path, layout
):
    """Uses `feature_dim=8`; `python -m benchmarks.thumos14` runs the same check at full size."""
    settings = write_dataset(
        layout, shared_directory / "thumos14/annotations", tmp_path / "data", feature_dim=8
    )
    run = train("guef-thumos14", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING | settings)
    assert run.record["data"]["videos"] == {"train": 200, "val": 0, "test": 212}
    assert (run.metrics["videos"], len(run.metrics["ap"]), run.metrics["protocol"]) == (
        212,
        20,
        "snippets",
    )


def test_localization_trains_on_raw_videos_with_imbalanced_classes(tmp_path, tiny_vit_path):
    data_directory = write_untrimmed_videos(tmp_path / "scenes", count=7) / "videos"
    rows = [f"SCENE_0{i}.MP4;{'rare' if i == 0 else 'common'}" for i in range(7)]
    (data_directory / "labels.csv").write_text("\r\n".join(["Video;Label", *rows]))
    run = train(
        "localization", data_directory, tmp_path / "run", extractor=tiny_vit_path, **SHORT_TRAINING
    )
    assert run.record["classes"] == ["common", "rare"]
    assert run.record["data"]["videos"]["test"] == 1

    video = data_directory / "scene_00.mp4"
    predictor = load_run(run.folder)
    [feature_path] = extract(video, tmp_path / "same", tiny_vit_path)
    video_result, feature_result = predictor.predict(video, feature_path).results
    assert np.array_equal(video_result.curves["attention"], feature_result.curves["attention"])

    other_weights = tmp_path / "other.safetensors"
    write_weights_file(other_weights, ViT(64, depth=1).state_dict(), {})
    np.save(tmp_path / "no_metadata.npy", np.load(feature_path))
    for incompatible_path in (
        *extract(video, tmp_path / "a", str(other_weights)),
        *extract(video, tmp_path / "b", tiny_vit_path, 1.0),
        tmp_path / "no_metadata.npy",
    ):
        with pytest.raises(TwoviewError, match="features do not match the run's"):
            predictor.predict(incompatible_path)
    with pytest.raises(TwoviewError, match="not the extractor"):
        load_run(run.folder, extractor=str(other_weights)).predict(video)


def test_extract_skips_up_to_date_files_and_does_not_overwrite_other_features(
    tmp_path, tiny_vit_path
):
    video_directory = tmp_path / "videos"
    output_directory = tmp_path / "out"
    black_frame = np.zeros((48, 64, 3), np.uint8)
    write_video(video_directory / "día 1/a.b.MP4", [black_frame] * 20)
    (video_directory / "broken.mp4").write_text("corrupt")
    assert "broken.mp4" in run_cli(
        "extract",
        video_directory,
        "--out",
        output_directory,
        "--extractor",
        tiny_vit_path,
        expect_failure=True,
    )
    (video_directory / "broken.mp4").unlink()
    feature_path = output_directory / "día 1/a.b.npy"
    modified_time = feature_path.stat().st_mtime_ns
    assert extract(video_directory, output_directory, tiny_vit_path) == [feature_path]
    assert feature_path.stat().st_mtime_ns == modified_time
    with pytest.raises(TwoviewError, match="a different extractor or snippet_seconds"):
        extract(video_directory, output_directory, tiny_vit_path, snippet_seconds=1)
    write_video(video_directory / "día 1/a.b.MP4", [black_frame] * 40)
    assert len(np.load(*extract(video_directory, output_directory, tiny_vit_path))) == 3


def test_extract_accepts_i3d_checkpoints(tmp_path):
    for name, channels in (("rgb", 3), ("flow", 2)):
        torch.save(I3D(channels).state_dict(), tmp_path / f"{name}_imagenet.pt")
    write_video(tmp_path / "a.mp4", [np.zeros((48, 64, 3), np.uint8)] * 10)
    values = np.load(*extract(tmp_path / "a.mp4", tmp_path / "out", str(tmp_path)))
    assert values.shape == (1, 2048)
    assert np.isfinite(values).all()


def test_refinement_preserves_the_map_of_an_undertrained_first_stage(feature_directory, tmp_path):
    settings = {"steps": 250, "lr": 2e-3, "snippets": 32, "evaluations": 1}
    # The pseudo segments come from DELU's post-processing, so that is the baseline.
    settings |= {"postprocessing": "delu", "protocol": "seconds"}
    log = train("guef-small", feature_directory, tmp_path, refine=True, **settings).table("log")
    first_stage_map, second_stage_map = log["test_map_avg"]
    assert first_stage_map > 70
    assert second_stage_map > first_stage_map - 10
