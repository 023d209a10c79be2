"""Recognition training, evaluation and prediction, end to end."""

import json
import shutil
import subprocess

import nbformat
import numpy as np
import pytest
import torch
import transformers
from conftest import REPOSITORY_ROOT, SCRIPTS_DIRECTORY, run_cli
from safetensors.torch import load_file

from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.predict import load_run
from twoview.presets import PRESETS
from twoview.training.run import open_run

SHORT_TRAINING = {"epochs": 1, "frames": 4, "precision": "fp32"}


def test_recognition_cli_trains_and_predicts_from_class_directories(clip_directory, tmp_path):
    command = ["train", "gag-demo", "--data", clip_directory, "--out", tmp_path / "run", "epochs=2"]
    assert "generated data" in run_cli(*command)
    run = open_run(tmp_path / "run")
    assert {"ce", "gate_mean", "gate_open", "agreement", "test_top1", "seconds"} <= set(
        run.table("log")
    )
    cells = nbformat.read(run.folder / "train.ipynb", 4).cells
    assert (
        sum(
            "image/png" in output.get("data", {})
            for cell in cells
            for output in cell.get("outputs", [])
        )
        == 2
    )

    stored_predictions = run.read_arrays("predictions")
    moved_directory = shutil.move(run.folder, tmp_path / "moved")
    predicted = json.loads(
        run_cli(
            "predict",
            moved_directory,
            *(clip_directory / name for name in stored_predictions["video"]),
            "--json",
        )
    )
    assert [p["label"] for p in predicted] == [
        run.record["classes"][i] for i in stored_predictions["predicted"]
    ]
    assert [p["confidence"] for p in predicted] == pytest.approx(
        stored_predictions["confidence"], abs=1e-3
    )

    shutil.move(moved_directory, run.folder)
    modified_times = {path.name: path.stat().st_mtime_ns for path in run.folder.glob("[!.]*")}
    run_cli(*command)
    assert "epochs: stored 2, requested 3" in run_cli(
        *command[:-1], "epochs=3", expect_failure=True
    )
    assert modified_times == {
        path.name: path.stat().st_mtime_ns for path in run.folder.glob("[!.]*")
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("epoch=2", "Did you mean 'epochs'"),
        ("epochs=two", "epochs=two"),
        ("method=gga", "Did you mean 'gag'"),
        ("lr=nan", "lr=nan"),
        ("epochs", "name=value"),
        ("backbone=timesformer", "Did you mean 'timesformer-"),
    ],
)
def test_train_command_reports_error_for_invalid_setting(
    clip_directory, tmp_path, setting, message
):
    assert message in run_cli(
        "train",
        "gag-demo",
        "--data",
        clip_directory,
        "--out",
        tmp_path,
        setting,
        expect_failure=True,
    )
    assert not (tmp_path / "run.json").exists()


def test_training_notebook_converts_and_validates_papermill_parameters(clip_directory, tmp_path):
    notebook = REPOSITORY_ROOT / "nbs/experiments/train_recognition.ipynb"
    command = [
        SCRIPTS_DIRECTORY / "papermill",
        notebook,
        tmp_path / "out.ipynb",
        "-p",
        "preset",
        "gag-demo",
    ]
    command += [
        "-p",
        "data",
        clip_directory,
        "-p",
        "out",
        tmp_path,
        "-p",
        "flip",
        "false",
        "-y",
        "{lr: 1e-4}",
    ]
    invalid_result = subprocess.run([*command, "-p", "epoch", "1"], capture_output=True, text=True)
    assert invalid_result.returncode
    assert "Did you mean 'epochs'" in invalid_result.stderr
    valid_result = subprocess.run([*command, "-p", "epochs", "1"], capture_output=True, text=True)
    assert "Epoch 1/1" in valid_result.stderr, valid_result.stderr
    settings = open_run(tmp_path).settings
    assert (settings["flip"], settings["lr"], settings["epochs"]) == (False, 1e-4, 1)


def test_train_reports_every_missing_and_unreadable_video(clip_directory, tmp_path):
    data_directory = shutil.copytree(clip_directory, tmp_path / "data")
    rows = [f"{path.name},{path.parent.name}" for path in data_directory.glob("*/*.mp4")]
    (data_directory / "labels.csv").write_text("\n".join(["video,label", *rows]))
    (data_directory / "sway/sway_01.mp4").unlink()
    for name in ("sway/sway_02.mp4", "pulse/pulse_00.mp4"):
        (data_directory / name).write_text("not a video")
    with pytest.raises(TwoviewError, match="(?s)sway_01.*allow_missing.*pulse_00.*sway_02"):
        train("gag-demo", data_directory, tmp_path / "run", **SHORT_TRAINING)
    for name in ("sway/sway_02.mp4", "pulse/pulse_00.mp4"):
        (data_directory / name).unlink()
    run = train("gag-demo", data_directory, tmp_path / "run", allow_missing=True, **SHORT_TRAINING)
    assert run.record["data"]["missing"] == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "baseline", "crop": "random", "flip": True},
        {"method": "whole", "backbone": "slowfast-tiny", "freeze_batch_norm": True},
        {"views": 3, "gate": "learned", "fusion": "evidential", "calibration_folds": 2},
        {"gate": "evidential", "validation_share": 0.2, "epochs": 3},
        {"backbone": "motion-probe", "method": "nag"},
    ],
)
def test_saved_weights_reproduce_the_reported_score_for_each_method(
    clip_directory, tmp_path, settings
):
    run = train("gag-demo", clip_directory, tmp_path, **SHORT_TRAINING | settings)
    stored_predictions = run.read_arrays("predictions")
    log = run.table("log")
    selected_epoch = log["val_top1"][::-1].idxmax() if "val_top1" in log else len(log) - 1
    assert run.metrics["top1"] == pytest.approx(log["test_top1"][selected_epoch])
    assert stored_predictions["logits_views"].shape[1] == settings.get("views", 2)
    table = (
        load_run(tmp_path)
        .predict(*(clip_directory / name for name in stored_predictions["video"]))
        .table
    )
    assert table["confidence"].tolist() == pytest.approx(stored_predictions["confidence"], abs=0.05)


def test_nag_equals_gag_without_the_agreement_term(clip_directory, tmp_path):
    runs = {"nag": {"method": "nag"}, "beta 0": {"beta": 0}, "gag": {}, "disjoint": {"alpha": 0}}
    runs = {
        key: train(
            "gag-demo", clip_directory, tmp_path / key, threshold=0, **SHORT_TRAINING | settings
        )
        for key, settings in runs.items()
    }
    heads = {name: load_file(run.weights)["head.weight"] for name, run in runs.items()}
    assert heads["nag"].equal(heads["beta 0"])
    assert not heads["nag"].equal(heads["gag"])
    assert (
        runs["disjoint"].table("log")["gate_open"][0]
        == 0
        < runs["gag"].table("log")["gate_open"][0]
    )


def test_tuning_never_scores_a_test_video(clip_directory, tmp_path):
    test_run, tuning_run = (
        train("gag-demo", clip_directory, tmp_path / str(tune), tune=tune, **SHORT_TRAINING)
        for tune in (False, True)
    )
    assert not set(test_run.read_arrays("predictions")["video"]) & set(
        tuning_run.read_arrays("predictions")["video"]
    )
    assert (
        sum(tuning_run.record["data"]["videos"].values())
        == test_run.record["data"]["videos"]["train"]
    )


@pytest.mark.parametrize("backbone", ["timesformer-pico", "motion-probe"])
def test_cross_validation_scores_every_clip_without_group_leakage(
    clip_directory, tmp_path, backbone
):
    rows = [
        f"{p.name},{p.parent.name},person {p.stem[-1]}"
        for p in sorted(clip_directory.glob("*/*.mp4"))
    ]
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("\n".join(["video,label,group", *rows]))
    run = train(
        "gag-demo",
        clip_directory,
        tmp_path / "run",
        labels=labels_path,
        folds=3,
        backbone=backbone,
        **SHORT_TRAINING,
    )
    stored_predictions = run.read_arrays("predictions")
    split = run.table("split")
    assert sorted(stored_predictions["video"]) == sorted(split["video"])
    assert len(split) == 18
    assert (split.groupby("group")["fold"].nunique() == 1).all()
    assert run.metrics["top1"] == pytest.approx(run.table("log")["test_top1"].iloc[-1])
    assert len(load_run(run.folder).predict(clip_directory / "sway").table) == 6
    assert not (run.folder / "folds").exists()


def test_evaluate_reproduces_the_training_run_score(clip_directory, tmp_path):
    run = train(
        "gag-demo", clip_directory, tmp_path / "run", backbone="motion-probe", **SHORT_TRAINING
    )
    for name in run.read_arrays("predictions")["video"]:
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip_directory / name, tmp_path / "new" / name)
    command = [
        "evaluate",
        run.folder,
        "--data",
        tmp_path / "new",
        "--json",
        "--out",
        tmp_path / "out",
    ]
    metrics = json.loads(run_cli(*command))
    assert (metrics["top1"], metrics["verdict"]) == (run.metrics["top1"], run.metrics["verdict"])
    assert (tmp_path / "out/report.html").exists()
    (tmp_path / "new/sway").rename(tmp_path / "new/spin")
    assert load_run(run.folder).evaluate(tmp_path / "new").metrics["verdict"]["spin"]["recall"] == 0


def test_distributed_training_and_accumulation_match_one_process(clip_directory, tmp_path):
    """With 15 videos and `batch_size=7`, shards are uneven and one is empty in the last batch."""
    settings = SHORT_TRAINING | {
        "epochs": 2,
        "batch_size": 7,
        "optimizer": "sgd",
        "lr": 0.02,
        "threshold": 0,
    }
    settings |= {"device": "cpu"}
    reference_run = train("gag-demo", clip_directory, tmp_path / "single", **settings)
    arguments = [f"{name}={value}" for name, value in settings.items()]
    run_cli(
        "train",
        "gag-demo",
        "--data",
        clip_directory,
        "--out",
        tmp_path / "distributed",
        *arguments,
        "processes=2",
    )
    accumulated_run = train(
        "gag-demo",
        clip_directory,
        tmp_path / "accumulated",
        accumulate=3,
        recompute=True,
        **settings,
    )
    for run in (open_run(tmp_path / "distributed"), accumulated_run):
        torch.testing.assert_close(
            load_file(run.weights), load_file(reference_run.weights), atol=1e-5, rtol=1e-4
        )
        actual = run.read_arrays("predictions")
        expected = reference_run.read_arrays("predictions")
        assert actual["video"].tolist() == expected["video"].tolist()
        assert np.allclose(actual["logits_views"], expected["logits_views"], atol=1e-4)
        assert np.allclose(run.table("log")["ce"], reference_run.table("log")["ce"], atol=1e-5)


def test_gradients_are_synchronized_once_per_step(tmp_path):
    from twoview.recognition.objective import MultiViewObjective, backpropagate_views

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    objective = torch.nn.parallel.DistributedDataParallel(MultiViewObjective(torch.nn.Linear(4, 3)))
    synchronized_buckets = []

    def record_bucket(state, bucket):
        synchronized_buckets.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    objective.register_comm_hook(None, record_bucket)
    for is_last_microbatch in (False, True):
        backpropagate_views(
            objective, torch.randn(3, 2, 4), torch.tensor([0, 1]), sync_gradients=is_last_microbatch
        )
    torch.distributed.destroy_process_group()
    assert synchronized_buckets == [0]


def test_transformers_classifier_trains_and_loads_without_its_source_checkpoint(
    clip_directory, tmp_path
):
    dimensions = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = transformers.VideoMAEConfig(image_size=32, num_frames=4, num_labels=400, **dimensions)
    model_directory = tmp_path / "mae"
    transformers.VideoMAEForVideoClassification(config).save_pretrained(model_directory)
    with pytest.raises(TwoviewError, match="Set frames=4"):
        train(
            "gag-demo",
            clip_directory,
            tmp_path / "run",
            backbone="transformers",
            weights=model_directory,
        )
    run = train(
        "gag-demo",
        clip_directory,
        tmp_path / "run",
        backbone="transformers",
        weights=model_directory,
        **SHORT_TRAINING,
    )
    shutil.rmtree(model_directory)
    stored_predictions = run.read_arrays("predictions")
    [result] = load_run(run.folder).predict(clip_directory / stored_predictions["video"][0]).results
    assert result.confidence == pytest.approx(stored_predictions["confidence"][0], abs=0.02)


def test_custom_backbone_trains_and_requires_explicit_backbone_to_load(
    clip_directory, tmp_path, monkeypatch
):
    (tmp_path / "custom_model.py").write_text(
        "from torch import nn\n"
        "def build(classes, frames):\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(24, classes))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = train(
        "gag-demo",
        clip_directory,
        tmp_path / "run",
        backbone="custom_model:build",
        **SHORT_TRAINING,
    )
    with pytest.raises(TwoviewError, match="--backbone"):
        load_run(run.folder)
    assert (
        len(
            load_run(run.folder, backbone="custom_model:build")
            .predict(clip_directory / "sway")
            .table
        )
        == 6
    )


@pytest.mark.parametrize("backbone", ["timesformer", "slowfast"])
def test_paper_presets_train_one_step_at_the_published_clip_size(clip_directory, backbone):
    """A backbone's three presets differ only in `dataset`, so one step covers all of them."""
    from twoview.recognition.dataloader import MultiViewDataset
    from twoview.recognition.dataset import load_dataset
    from twoview.recognition.train import _build_initial_model
    from twoview.recognition.training_loop import fit_model
    from twoview.training.distributed import initialize_distributed

    configs = [PRESETS[f"gag-{backbone}-{name}"].config for name in ("ucf101", "hmdb51", "haa500")]
    [config] = {
        c.model_copy(update={"dataset": "auto", "weights": "random", "epochs": 1}) for c in configs
    }
    assert (config.frames, config.size) == ({"timesformer": 32, "slowfast": 64}[backbone], 224)
    model = _build_initial_model(config, ["a", "b", "c"])
    dataset = MultiViewDataset(
        load_dataset(clip_directory, config).subsets["train"][:1], config, ["views"]
    )
    initial_head = model.head.weight.clone()
    [row] = fit_model(model, {"train": dataset}, initialize_distributed("auto", "auto"))
    assert np.isfinite(row["ce"])
    assert not model.head.weight.cpu().equal(initial_head)
