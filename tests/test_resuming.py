"""Resuming after signals and failures, and locking of the run directory."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from conftest import SCRIPTS_DIRECTORY, run_cli
from safetensors.torch import load_file

from twoview.backbones.checkpoints import read_weights_file
from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.predict import load_run
from twoview.presets import create_config
from twoview.training import run as run_module
from twoview.training.run import lock_run, open_run

PRESET_SETTINGS = {
    "gag-demo": {
        "epochs": 12,
        "batch_size": 2,
        "dropout": 0.3,
        "crop": "random",
        "flip": True,
        "gate": "learned",
        "validation_share": 0.2,
    },
    "guef-small": {"refine": True, "steps": 120, "evaluations": 2},
    "localization": {"supervision": "clicks", "steps": 40, "folds": 2, "members": 1},
}


def read_checkpoint_step(run_directory):
    with contextlib.suppress(TwoviewError):
        return read_weights_file(run_directory / "checkpoint.safetensors").config["step"]
    return 0


def interrupt_after_step(step, command, run_directory, signal_number, worker_count):
    """Run `command`, send `signal_number` after `step`, and assert that all descendants exit."""
    # A Jupyter kernel runs for another second after its parent is killed.
    step = max(step, read_checkpoint_step(run_directory) + 1)
    environment = os.environ | {"TWOVIEW_WORKERS": str(worker_count)}
    process = subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # If pytest runs as a background job, its children inherit SIG_IGN for SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while read_checkpoint_step(run_directory) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    descendants = psutil.Process(process.pid).children(recursive=True)
    # Ctrl-C signals the whole process group; SIGKILL is sent to one process.
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    message = process.communicate(timeout=30)[1]
    assert process.returncode, message
    assert "Traceback" not in message, message
    assert "Kernel" not in message, message
    assert signal_number != signal.SIGINT or "Interrupted" in message
    alive = psutil.wait_procs(descendants, timeout=10)[1]
    assert descendants
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    assert not (run_directory / "metrics.json").exists()


@pytest.mark.parametrize(
    ("preset", "interrupt_steps"),
    [("gag-demo", (2, 10)), ("guef-small", (5, 125)), ("localization", (5, 85))],
)
def test_resumed_run_matches_the_weights_of_an_uninterrupted_run(
    clip_directory, feature_directory, tmp_path, preset, interrupt_steps
):
    data_directory = clip_directory if preset == "gag-demo" else feature_directory
    run_directory = tmp_path / "interrupted"
    arguments = [
        "train",
        preset,
        "--data",
        data_directory,
        "--out",
        run_directory,
        "checkpoint_seconds=0",
        "device=cpu",
    ]
    arguments += [f"{name}={value}" for name, value in PRESET_SETTINGS[preset].items()]
    interrupt_after_step(
        interrupt_steps[0],
        [SCRIPTS_DIRECTORY / "twoview", *arguments],
        run_directory,
        signal.SIGKILL,
        worker_count=2,
    )
    with pytest.raises(TwoviewError, match="has not finished"):
        load_run(run_directory)
    interrupt_after_step(
        interrupt_steps[1],
        [SCRIPTS_DIRECTORY / "twoview", *arguments],
        run_directory,
        signal.SIGINT,
        worker_count=0,
    )
    (run_directory / ".draft-checkpoint.safetensors").write_text("partial write")
    run_cli(*arguments)

    uninterrupted_run = train(
        preset, data_directory, tmp_path / "uninterrupted", device="cpu", **PRESET_SETTINGS[preset]
    )
    torch.testing.assert_close(
        load_file(open_run(run_directory).weights),
        load_file(uninterrupted_run.weights),
        atol=0,
        rtol=0,
    )
    logs = [
        run.table("log").filter(regex="^(?!.*seconds)")
        for run in (open_run(run_directory), uninterrupted_run)
    ]
    assert logs[0].equals(logs[1])
    assert not list(run_directory.glob("*checkpoint*"))


def test_sigint_terminates_all_sweep_processes(feature_directory, tmp_path):
    arguments = [
        "reproduce",
        "guef-small",
        "--data",
        feature_directory,
        "--out",
        tmp_path,
        "seed=0,1",
    ]
    command = [SCRIPTS_DIRECTORY / "twoview", *arguments, "checkpoint_seconds=0"]
    interrupt_after_step(1, command, tmp_path / "guef-small/seed=0", signal.SIGINT, worker_count=0)
    assert not (tmp_path / "guef-small/seed=1").exists()


def test_write_error_contains_file_path_and_run_resumes(feature_directory, tmp_path):
    program = "import sys; from twoview.experiment import train"
    program += "; train('guef-small', *sys.argv[1:], steps=4)"

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = subprocess.run(
        [sys.executable, "-Bc", program, feature_directory, tmp_path],
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
    )
    assert "checkpoint.safetensors: cannot be written" in result.stderr
    assert not list(tmp_path.glob("*.safetensors"))
    assert train("guef-small", feature_directory, tmp_path, steps=4).is_finished


def test_non_finite_loss_preserves_the_last_finite_checkpoint(clip_directory, tmp_path):
    with pytest.raises(TwoviewError, match="not finite"):
        train(
            "gag-demo",
            clip_directory,
            tmp_path,
            optimizer="sgd",
            lr=1e6,
            batch_size=2,
            checkpoint_seconds=0,
        )
    assert all(
        tensor.isfinite().all()
        for tensor in load_file(tmp_path / "checkpoint.safetensors").values()
    )


def test_out_of_memory_error_suggests_settings(clip_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "twoview.recognition.training_loop.backpropagate_views",
        lambda *_, **__: torch.empty(2**60, dtype=torch.uint8),
    )
    with pytest.raises(TwoviewError, match="Out of memory.*accumulate=2.*recompute=true"):
        train("gag-demo", clip_directory, tmp_path, epochs=1)
    monkeypatch.undo()
    assert train(
        "gag-demo", clip_directory, tmp_path, epochs=1, accumulate=2, recompute=True
    ).is_finished


def test_run_directory_rejects_a_concurrent_or_different_run(
    feature_directory, clip_directory, tmp_path, monkeypatch
):
    data_directory = shutil.copytree(feature_directory, tmp_path / "data")
    run_directory = tmp_path / "run"
    monkeypatch.setattr(run_module, "_LOCK_TIMEOUT_SECONDS", 0.1)
    lock_program = "import sys, filelock; lock = filelock.FileLock(sys.argv[1])"
    lock_program += "; lock.acquire(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", lock_program, run_directory / ".lock"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as lock_process:
        lock_process.stdout.readline()
        with (
            pytest.raises(TwoviewError, match="another process"),
            lock_run(run_directory, create_config("guef-small")),
        ):
            pass
        lock_process.communicate(b"\n")
    train("guef-small", data_directory, run_directory, steps=2)
    with pytest.raises(TwoviewError, match="contains a localization run"):
        train("gag-demo", clip_directory, run_directory)
    with pytest.raises(TwoviewError, match="files that are not a run"):
        train("guef-small", data_directory, data_directory)
    (data_directory / "scene_00.npy").write_bytes(
        (data_directory / "scene_00.npy").read_bytes()[:-2] + b"\0\0"
    )
    with pytest.raises(TwoviewError, match="other data"):
        train("guef-small", data_directory, run_directory, steps=2)
