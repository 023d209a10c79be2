"""Benchmark twoview against baseline implementations.

    python -m benchmarks [WORK ...] [--device cuda] [--data DIRECTORY] [--only VARIANT ...]

Each variant runs in a separate process, which isolates its peak memory. Its steps are interleaved
with twoview's, so that drift in machine speed affects both equally.
"""

import argparse
import importlib
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from twoview.core.devices import select_device

BASELINE_VARIANTS = ("peer bf16", "peer bf16 tuned", "peer fp32")


class Workload(NamedTuple):
    """`benchmarks.<module>.<function>(variant, device, *arguments)` returns the step to time."""

    module: str
    function: str
    variants: tuple[str, ...]
    arguments: tuple = ()


def create_workloads(data_directory: Path, temporary_directory: Path) -> dict[str, Workload]:
    """Return all workloads by name."""
    script_variants = ("peer bf16", "peer fp32")
    return {
        **{
            f"extract-{name}": Workload(
                "encoding",
                "prepare_extraction",
                (*script_variants, "ours fp32"),
                (name, data_directory, temporary_directory),
            )
            for name in ("room", "clips", "1080p", "4k")
        },
        "recognition": Workload(
            "encoding",
            "prepare_clip_encoding",
            ("motion-probe", "motion-probe fp32", *script_variants),
            (data_directory, temporary_directory),
        ),
        "timesformer-8": Workload(
            "models",
            "prepare_timesformer_step",
            (*BASELINE_VARIANTS, "ours fp32", "ours compiled"),
            (8,),
        ),
        "timesformer-32": Workload(
            "models",
            "prepare_timesformer_step",
            (*BASELINE_VARIANTS, "ours recompute", "ours compiled"),
            (32,),
        ),
        "slowfast": Workload(
            "models", "prepare_slowfast_step", (*BASELINE_VARIANTS, "ours fp32", "ours compiled")
        ),
        "guef": Workload("models", "prepare_guef_step", (*BASELINE_VARIANTS, "ours fp32")),
        "video-ucf101": Workload("files", "prepare_video_loading", ("peer",), (data_directory,)),
        "video-720p": Workload(
            "files", "prepare_video_loading", ("peer",), (data_directory, temporary_directory)
        ),
        "map": Workload("files", "prepare_map_scoring", ("peer",), (data_directory,)),
    }


def _get_peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


_worker_state: dict = {}  # the state of one variant, in its worker process


def _initialize_worker(workload: Workload, variant: str, device: torch.device) -> None:
    module = importlib.import_module(f"benchmarks.{workload.module}")
    _worker_state.update(device=device, initial_memory=_get_peak_memory_gib(device))
    _worker_state["step"] = getattr(module, workload.function)(variant, device, *workload.arguments)
    for _ in range(2):  # warm-up; only the second step runs with the optimizer state allocated
        _worker_state["step"]()


def _time_step() -> float:
    start_time = time.perf_counter()
    _worker_state["step"]()
    return time.perf_counter() - start_time


def _get_memory_increase_gib() -> float:
    return _get_peak_memory_gib(_worker_state["device"]) - _worker_state["initial_memory"]


def _count_step_flops() -> int:
    with FlopCounterMode(display=False) as counter:
        _worker_state["step"]()
    return counter.get_total_flops()


def start_worker(workload: Workload, variant: str, device: torch.device) -> ProcessPoolExecutor:
    """Start a process that has built and warmed up `variant` of `workload`."""
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    executor.submit(_initialize_worker, workload, variant, device).result()
    return executor


def time_workers(workers: list[ProcessPoolExecutor], budget_seconds: float) -> list[float]:
    """Return each worker's median step time, over interleaved rounds lasting `budget_seconds`."""
    rounds: list[list[float]] = []
    while sum(map(sum, rounds)) < budget_seconds:
        rounds.append([worker.submit(_time_step).result() for worker in workers])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare_variants(
    name: str, workload: Workload, variants: list[str], device: torch.device, budget_seconds: float
) -> float:
    """Print a table row for each of `variants`, and return twoview's FLOP/s."""
    with start_worker(workload, "ours", device) as twoview_worker:
        timings = [] if variants else time_workers([twoview_worker], budget_seconds)
        for variant in variants:
            with start_worker(workload, variant, device) as variant_worker:
                seconds, variant_seconds = time_workers(
                    [twoview_worker, variant_worker], budget_seconds
                )
                memory, variant_memory = (
                    worker.submit(_get_memory_increase_gib).result()
                    for worker in (twoview_worker, variant_worker)
                )
            timings.append(seconds)
            print(
                f"| {name} | {variant} | {seconds:.3f} | {variant_seconds:.3f} "
                f"| {variant_seconds / seconds:.2f}x | {memory:.2f} | {variant_memory:.2f} |",
                flush=True,
            )
        flops = (
            twoview_worker.submit(_count_step_flops).result() if workload.module == "models" else 0
        )
    return flops / statistics.median(timings)


def main(temporary_directory: Path) -> None:
    """Parse the command line, and print the comparison table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work",
        nargs="*",
        help=", ".join(create_workloads(temporary_directory, temporary_directory)),
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("../shared/data"),
        help="directory that contains ucf101/, room/ and the other datasets",
    )
    parser.add_argument("--only", nargs="*", help="variants to compare with twoview")
    parser.add_argument("--budget", type=float, default=15, help="seconds of timing per comparison")
    options = parser.parse_args()
    device_config = select_device(options.device)
    peak_flops = compare_variants(
        "peak", Workload("models", "prepare_matrix_product", ()), [], device_config.device, 2
    )
    print(
        f"{device_config}, torch {torch.__version__}; "
        f"matrix products: {peak_flops / 1e9:.0f} GFLOP/s\n"
    )
    print("| Work | Against | Our seconds | Its seconds | Ours is faster by | Our GiB | Its GiB |")
    print("|---" * 7 + "|")
    peak_fractions = {}
    for name, workload in create_workloads(options.data, temporary_directory).items():
        if options.work and name not in options.work:
            continue
        if workload.module != "models" and not options.data.is_dir():
            print(f"| {name} | not run: {options.data} does not exist |")
            continue
        variants = [
            variant
            for variant in workload.variants
            if options.only is None or variant in options.only
        ]
        if device_config.dtype != torch.bfloat16:  # emulated bf16 is about 100 times slower
            variants = [variant for variant in variants if "bf16" not in variant]
        peak_fractions[name] = (
            compare_variants(name, workload, variants, device_config.device, options.budget)
            / peak_flops
        )
    print(
        "\nFraction of peak FLOP/s:",
        ", ".join(f"{name} {value:.0%}" for name, value in peak_fractions.items() if value),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        importlib.import_module("benchmarks.__main__").main(Path(directory))
