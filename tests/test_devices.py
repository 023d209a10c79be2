"""Device selection and precision, on a CUDA GPU if available and on a mock device."""

import subprocess
import sys

import pytest
import torch
from conftest import FORMAT_1_DIRECTORY, REPOSITORY_ROOT
from safetensors.torch import load_file

from twoview.core import devices
from twoview.core.devices import select_device
from twoview.core.errors import TwoviewError
from twoview.data.synthetic import write_untrimmed_videos
from twoview.experiment import train

REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU is available")
CROSS_DEVICE_PROGRAM = """
import sys
import pytest, torch
from twoview.experiment import train
from twoview.predict import load_run

device, clips, scenes, encoder, output_directory = sys.argv[1:]
if device == "mock:0":
    import mock_device
with pytest.raises(RuntimeError, match="two devices"):
    torch.ones(2, device=device) + torch.ones(2)
base_settings = {"epochs": 1, "frames": 2, "size": 32}
runs = [
    ("gag-demo", clips, base_settings),
    ("gag-demo", clips, base_settings | {"backbone": "motion-probe"}),
    ("recognition", clips, base_settings | {"weights": encoder, "calibration_folds": 2}),
    ("localization", scenes, {"extractor": encoder, "steps": 3, "calibration_folds": 2}),
    ("guef-small", scenes, {"extractor": encoder, "steps": 2, "evaluations": 1, "refine": True}),
]
for index, (preset, data_directory, settings) in enumerate(runs):
    run = train(preset, data_directory, f"{output_directory}/{index}", device=device, **settings)
    is_recognition = data_directory == clips
    video = f"{clips}/sway/sway_00.mp4" if is_recognition else f"{scenes}/videos/scene_00.mp4"
    device_confidence, cpu_confidence = (
        load_run(run.folder, name).predict(video, threshold=0).table["confidence"].max()
        for name in (device, "cpu")
    )
    assert device_confidence == pytest.approx(cpu_confidence, abs=0.05), (preset, settings)
"""


@pytest.mark.parametrize("device", ["mock:0", pytest.param("cuda:0", marks=REQUIRES_CUDA)])
def test_predictions_after_non_cpu_training_match_cpu_predictions(device, clip_directory, tmp_path):
    scene_directory = write_untrimmed_videos(tmp_path / "scenes", count=6)
    encoder = FORMAT_1_DIRECTORY.parent / "format-2/dinov2"
    command = [
        sys.executable,
        "-c",
        CROSS_DEVICE_PROGRAM,
        device,
        clip_directory,
        scene_directory,
        encoder,
        tmp_path,
    ]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=REQUIRES_CUDA)])
def test_fp16_training_with_loss_scaling_matches_fp32(device, clip_directory, tmp_path):
    settings = {"epochs": 1, "frames": 2, "optimizer": "sgd", "lr": 0.02, "device": device}
    fp16_head, fp32_head, initial_head = (
        load_file(
            train("gag-demo", clip_directory, tmp_path / name, **settings | overrides).weights
        )["head.weight"]
        for name, overrides in (
            ("a", {"precision": "fp16"}),
            ("b", {"precision": "fp32"}),
            ("c", {"lr": 1e-9}),
        )
    )
    assert 0 < (fp16_head - fp32_head).norm() < 0.05 * (fp32_head - initial_head).norm()


@pytest.mark.parametrize(
    ("major_version", "dtype"), [(6, "float32"), (7, "float16"), (9, "bfloat16")]
)
def test_default_dtype_is_the_fastest_for_the_compute_capability(monkeypatch, major_version, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major_version, 5))
    assert devices._select_fastest_dtype(torch.device("cuda")) == getattr(torch, dtype)


def test_select_device_sets_the_current_cuda_device_before_allocating(monkeypatch):
    def raise_interrupt(name):
        raise KeyboardInterrupt(name)

    monkeypatch.setattr(torch.cuda, "set_device", raise_interrupt)
    with pytest.raises(KeyboardInterrupt, match="cuda:1"):
        select_device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "3")
    with pytest.raises(KeyboardInterrupt, match="cuda:3"):
        select_device("cuda")


def test_select_device_warns_about_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch, capsys):
    executable = tmp_path / "nvidia-smi"
    executable.write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    devices._warn_about_unusable_gpu.cache_clear()
    assert select_device().device.type == "cpu"
    assert "has a GPU, but torch" in capsys.readouterr().err


def test_train_rejects_one_gpu_for_multiple_processes(clip_directory, tmp_path):
    with pytest.raises(TwoviewError, match="CUDA_VISIBLE_DEVICES"):
        train("gag-demo", clip_directory, tmp_path, processes=2, device="cuda:1")
