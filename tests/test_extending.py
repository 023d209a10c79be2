"""Spawn-based platforms, experiment trackers and custom models."""

import subprocess
import sys

import pytest
import torch
from conftest import run_cli
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from twoview.backbones.checkpoints import read_weights_file
from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.predict import load_run

SCRIPT_WITHOUT_MAIN_GUARD = """
import multiprocessing, os, sys
from twoview.experiment import train
from twoview.recognition import dataloader

multiprocessing.set_start_method("spawn")
dataloader._CAN_FORK = False
os.linesep = "\\r\\n"
os.environ["TWOVIEW_WORKERS"] = "2"
print("script started")
train("gag-demo", sys.argv[1], "threads", epochs=1, device="cpu")
train("gag-demo", sys.argv[1], "processes", epochs=1, processes=2, device="cpu")
"""


def test_script_without_a_main_guard_runs_once_with_the_spawn_start_method(
    clip_directory, tmp_path
):
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    command = [sys.executable, "script.py", clip_directory]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("script started") == 1, result.stderr
    forked_run = train("gag-demo", clip_directory, tmp_path / "forked", epochs=1, device="cpu")
    torch.testing.assert_close(
        read_weights_file(forked_run.weights).weights,
        read_weights_file(tmp_path / "threads/weights.safetensors").weights,
    )
    assert b"\r" not in (tmp_path / "threads/log.csv").read_bytes()


@pytest.mark.parametrize(
    ("preset", "fixture_name", "column", "settings"),
    [
        ("gag-demo", "clip_directory", "ce", {"epochs": 2}),
        ("guef-small", "feature_directory", "loss", {"steps": 5}),
    ],
)
def test_tensorboard_tracker_records_the_training_log(
    request, tmp_path, preset, fixture_name, column, settings
):
    run = train(
        preset, request.getfixturevalue(fixture_name), tmp_path, trackers="tensorboard", **settings
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars(column)
    assert [event.value for event in events] == pytest.approx(run.table("log")[column].tolist())


def test_missing_tracker_package_is_rejected_before_training(
    feature_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(TwoviewError, match="pip install wandb"):
        train("guef-small", feature_directory, tmp_path / "run", trackers="wandb")
    assert not (tmp_path / "run").exists()


def test_custom_localization_model_trains_and_requires_explicit_backbone_to_load(
    feature_directory, tmp_path
):
    model_name = "torch.nn:Linear"
    settings = {"steps": 60, "members": 1, "calibration_folds": 2, "lr": 0.02}
    run = train("localization", feature_directory, tmp_path / "run", model=model_name, **settings)
    assert run.metrics["map_avg"] > 50
    with pytest.raises(TwoviewError, match="If you trust that code"):
        load_run(run.folder)
    evaluation = load_run(run.folder, backbone=model_name).evaluate(feature_directory)
    assert evaluation.metrics["map_avg"] == pytest.approx(run.metrics["map_avg"])
    with pytest.raises(TwoviewError, match=r"expected logits \(2, 48, 3\)"):
        train("localization", feature_directory, tmp_path / "bad", model="torch.nn:Identity")


def test_version_flag_prints_the_version():
    assert run_cli("--version").split()[1][0].isdigit()
