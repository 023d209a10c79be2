"""Every explicit setting takes effect or is rejected."""

import platform
import shutil

import huggingface_hub
import psutil
import pytest
import torch
from conftest import FORMAT_1_DIRECTORY, run_cli
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import nn

from twoview import TwoviewError, extract, load_run, train
from twoview.backbones.checkpoints import download_hub_model
from twoview.core.devices import DeviceConfig, wrap_memory_errors
from twoview.core.storage import read_json, write_json
from twoview.data.synthetic import write_untrimmed_videos
from twoview.presets import create_config
from twoview.recognition.training_loop import create_optimizer
from twoview.reports.summary import create_run_report
from twoview.workflows.sweeps import create_sweep

SHORT_TRAINING = {"steps": 2, "evaluations": 1, "calibration_folds": 0, "members": 1}


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("guef-small", {"model": "module:function"}, "preset localization"),
        ("guef-small", {"extractor": "flow"}, "needs an appearance stream"),
        ("recognition", {"head_lr_factor": 1}, "head_lr_factor: does not apply"),
        ("recognition", {"stride": 2}, "stride: does not apply"),
        ("recognition", {"method": "nag", "beta": 0.1}, "beta: does not apply with method=nag"),
        ("gag-small", {"gate": "learned", "gate_temperature": 2}, "does not apply with gate="),
        ("gag-small", {"tune": True, "test_share": 0}, "does not apply with tune"),
    ],
)
def test_setting_without_effect_is_rejected(preset, settings, message):
    with pytest.raises(TwoviewError, match=message):
        create_config(preset, **settings)


def test_explicit_default_extractor_is_not_replaced_by_stored_features(tmp_path):
    scenes = write_untrimmed_videos(tmp_path / "scenes", count=4)
    extract(scenes / "videos", tmp_path / "data", "flow")
    shutil.copy(scenes / "gt.json", tmp_path / "data")
    command = ["train", "localization", "--data", tmp_path / "data", "--out", tmp_path / "run"]
    error = run_cli(*command, "extractor=facebook/dinov2-small", expect_failure=True)
    assert "the stored features have extractor=flow" in error


def test_sweep_does_not_split_column_mapping_and_selects_dataset_by_task(tmp_path):
    for name in ("thumos14", "ucf101"):
        (tmp_path / name).mkdir()
    settings = {"columns": "video:ID,label:type", "seed": "0"}
    [experiment] = create_sweep("localization", tmp_path, tmp_path, settings)
    assert experiment.config.columns == "video:ID,label:type"
    assert {run.data.name for run in create_sweep("small-recognition", tmp_path, tmp_path, {})} == {
        "ucf101"
    }


def test_data_check_accepts_suggested_snippet_seconds(feature_directory, tmp_path):
    directory = shutil.copytree(feature_directory, tmp_path / "data")
    document = read_json(directory / "gt.json")
    for video in document["database"].values():
        video["duration"] *= 2
        for annotation in video["annotations"]:
            annotation["segment"] = [2 * time for time in annotation["segment"]]
    write_json(directory / "gt.json", document)
    assert "would need snippet_seconds=1.2" in run_cli(
        "data", "check", directory, expect_failure=True
    )
    assert "No problems" in run_cli("data", "check", directory, "snippet_seconds=1.28")


def test_head_lr_factor_skips_the_pooling_head_of_a_pretrained_encoder():
    encoder = nn.ModuleDict({"head": nn.Linear(2, 2)})
    model = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(2, 3)})
    groups = create_optimizer(model, create_config("gag-xclip")).param_groups
    assert [(group["factor"], len(group["params"][0])) for group in groups] == [(1, 2), (200, 3)]


def test_zero_test_share_trains_on_one_clip_for_each_class(clip_directory, tiny_vit_path, tmp_path):
    for path in clip_directory.glob("*/*_00.mp4"):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True)
        shutil.copy(path, tmp_path / "data" / path.parent.name)
    settings = {"weights": tiny_vit_path, "frames": 2, "size": 32}
    with pytest.raises(TwoviewError, match="test_share=0"):
        train("recognition", tmp_path / "data", tmp_path / "run", **settings)
    run = train("recognition", tmp_path / "data", tmp_path / "run", test_share=0, **settings)
    assert "3 training videos" in str(create_run_report(run))
    prediction = load_run(run.folder).predict(clip_directory / "sway/sway_00.mp4")
    assert prediction.table["label"].tolist() == ["sway"]


def test_zero_test_share_trains_a_localizer_on_all_videos(feature_directory, tmp_path):
    directory = shutil.copytree(feature_directory, tmp_path / "data")
    document = read_json(directory / "gt.json")
    for video in document["database"].values():
        del video["subset"]
    write_json(directory / "gt.json", document)
    run = train("localization", directory, tmp_path / "run", test_share=0, **SHORT_TRAINING)
    assert run.record["data"]["videos"] == {"train": 24, "val": 0, "test": 0}
    assert "these are training scores" in str(create_run_report(run))


def test_slowfast_rejects_batch_norm_input_with_one_value_per_channel(clip_directory, tmp_path):
    settings = {"backbone": "slowfast-tiny", "frames": 4, "size": 32, "batch_size": 1, "epochs": 1}
    with pytest.raises(TwoviewError, match="batch_size"):
        train("gag-demo", clip_directory, tmp_path, **settings)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is configured")
def test_memory_is_released_after_training():
    with DeviceConfig(torch.device("cpu")).retain_freed_memory():
        torch.ones(2**26)
    resident_before = psutil.Process().memory_info().rss
    torch.ones(2**27)
    assert psutil.Process().memory_info().rss - resident_before < 2**27


@pytest.mark.parametrize("message", ["MPS backend out of memory", "not enough memory: you tried"])
def test_mps_and_windows_allocation_failures_raise_twoview_error(message):
    with (
        pytest.raises(TwoviewError, match="lower batch_size"),
        wrap_memory_errors("lower batch_size"),
    ):
        raise RuntimeError(message)


def test_hub_download_without_config_raises_error(monkeypatch):
    weights = str(FORMAT_1_DIRECTORY.with_name("format-2") / "dinov2/model.safetensors")

    def fail_to_download(*arguments, **options):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_to_download)
    monkeypatch.setattr(
        huggingface_hub,
        "try_to_load_from_cache",
        lambda name, file: weights if file == "model.safetensors" else None,
    )
    with pytest.raises(TwoviewError, match="could not be downloaded"):
        download_hub_model("owner/model")
