"""`weights=RUN` initializes training from that run, in both tasks."""

import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from twoview.core.errors import TwoviewError
from twoview.data.formats.activitynet import read_annotations
from twoview.experiment import train
from twoview.predict import load_run

NEGLIGIBLE_LR = {"lr": 1e-12}


@pytest.mark.parametrize("backbone", ["timesformer-pico", "slowfast-tiny", "motion-probe"])
def test_recognition_warm_start_preserves_classifier_rows_and_adds_new_classes(
    clip_directory, tmp_path, backbone
):
    settings = {"backbone": backbone, "epochs": 1, "frames": 4, "precision": "fp32"}
    initial_run = train("gag-demo", clip_directory, tmp_path / "first", **settings)
    data_directory = shutil.copytree(clip_directory, tmp_path / "data")
    (data_directory / "bounce").rename(
        data_directory / "wobble"
    )  # the other class indices decrease by 1
    continued_run = train(
        "gag-demo",
        data_directory,
        tmp_path / "second",
        weights=initial_run.folder,
        **settings | NEGLIGIBLE_LR,
    )
    initial_head, continued_head = (
        load_file(run.weights)["head.weight"] for run in (initial_run, continued_run)
    )
    assert initial_head.abs().max() > 1e-4
    torch.testing.assert_close(continued_head, torch.cat([initial_head[1:], 0 * initial_head[:1]]))


def test_video_probe_warm_start_loads_the_classifier(clip_directory, tmp_path):
    settings = {"size": 64, "calibration_folds": 0}
    initial_run = train(
        "recognition", clip_directory, tmp_path / "first", weights="random", **settings
    )
    continued_run = train(
        "recognition",
        clip_directory,
        tmp_path / "second",
        weights=initial_run.folder,
        ridge=1e9,
        **settings | NEGLIGIBLE_LR,
    )
    torch.testing.assert_close(load_file(continued_run.weights), load_file(initial_run.weights))
    with pytest.raises(TwoviewError, match="add size=64"):
        train("recognition", clip_directory, tmp_path / "third", weights=initial_run.folder)


@pytest.mark.parametrize(
    ("preset", "settings"), [("localization", {"folds": 2}), ("guef-small", {"refine": True})]
)
def test_localization_warm_start_loads_the_final_weights(
    feature_directory, tmp_path, preset, settings
):
    initial_run = train(
        preset, feature_directory, tmp_path / "first", steps=30, evaluations=1, **settings
    )
    continued_run = train(
        preset,
        feature_directory,
        tmp_path / "second",
        weights=initial_run.folder,
        steps=1,
        seed=1,
        **settings | NEGLIGIBLE_LR,
    )
    # The tolerance allows for the second stage's separate learning rate.
    torch.testing.assert_close(
        load_file(continued_run.weights), load_file(initial_run.weights), atol=3e-3, rtol=0
    )
    conflict = {"embed_dim": 32} if preset == "localization" else {"hmha": False}
    with pytest.raises(TwoviewError, match="that run has (embed_dim|hmha)"):
        train(
            preset,
            feature_directory,
            tmp_path / "third",
            weights=initial_run.folder,
            **settings | conflict,
        )
    with pytest.raises(TwoviewError, match="is not a run"):
        train(preset, feature_directory, tmp_path / "third", weights=tmp_path / "nowhere")


def test_warm_start_with_more_annotations_preserves_folds_and_class_weights(
    feature_directory, tmp_path, capsys
):
    annotation_table = read_annotations(feature_directory / "gt.json").segments[
        ["video", "label", "start", "end"]
    ]
    new_class = min(annotation_table["label"])
    annotation_table[annotation_table["label"] != new_class].to_csv(
        tmp_path / "few.csv", index=False
    )
    annotation_table.to_csv(tmp_path / "all.csv", index=False)
    initial_run = train(
        "localization",
        feature_directory,
        tmp_path / "a",
        labels=tmp_path / "few.csv",
        folds=3,
        steps=60,
    )
    continued_run = train(
        "localization",
        feature_directory,
        tmp_path / "b",
        labels=tmp_path / "all.csv",
        folds=3,
        steps=1,
        split_seed=5,
        weights=initial_run.folder,
        **NEGLIGIBLE_LR,
    )
    merged_splits = pd.merge(initial_run.table("split"), continued_run.table("split"), on="video")
    assert merged_splits["fold_x"].equals(merged_splits["fold_y"])
    assert "optimistically biased" not in capsys.readouterr().err

    video = next(feature_directory.rglob(f"{merged_splits['video'][0]}*"))
    initial_detections, continued_detections = (
        load_run(run.folder).predict(video, threshold=0).table
        for run in (initial_run, continued_run)
    )
    top_detection = initial_detections.loc[initial_detections["confidence"].idxmax()]
    assert (
        continued_detections[continued_detections["label"] == top_detection["label"]]["start"]
        - top_detection["start"]
    ).abs().min() < 0.3
