"""Check that time and memory grow at most linearly, at ten times the typical input size.

python -m benchmarks.scale
"""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from twoview.data.annotation_set import AnnotationSet, Video, create_annotation_table
from twoview.video.writing import write_video


def prepare_dataset_loading(video_count: int, directory: Path) -> Callable:
    """Return a step that loads `video_count` indexed videos from class directories."""
    from twoview.presets import create_config
    from twoview.recognition.dataset import load_dataset
    from twoview.video import index, scenes

    for video_index in range(video_count):
        path = directory / f"videos/class {video_index % 100}/{video_index}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    # Stub out the initial scan, whose cost is decoding, with synthetic index entries.
    index._try_scan_video = lambda path: index.VideoInfo(9, 48, 64, path.name, False, True)
    scenes.compute_scene_descriptor = lambda path: (
        np.random.default_rng(int(path.stem)).normal(size=1024).astype(np.float32) / 32
    )
    config = create_config("recognition")
    load_dataset(directory / "videos", config)  # type: ignore[arg-type]
    return lambda: load_dataset(directory / "videos", config)  # type: ignore[arg-type]


def prepare_guef_inference(snippet_count: int, directory: Path) -> Callable:
    """Return a step that runs GUEF and its proposals on features of shape (snippet_count, 2048)."""
    from twoview.core.devices import select_device
    from twoview.features.store import Features
    from twoview.localization.config import GuefConfig
    from twoview.localization.guef_model import GuefLocalizer

    model = GuefLocalizer(GuefConfig(), {"width": 2048}, 20)
    features = Features("", np.random.default_rng(0).random((snippet_count, 2048), np.float32))
    return lambda: model.localize_actions(features, select_device("cpu"))


def prepare_detection_scoring(detection_count: int, directory: Path) -> Callable:
    """Return a step that scores `detection_count` random detections."""
    from twoview.evaluation.detection import score_detections

    def sample_segments(row_count: int, rng: np.random.Generator) -> pd.DataFrame:
        video = rng.integers(detection_count // 150, size=row_count)
        start = rng.uniform(0, 200, row_count)
        return create_annotation_table(
            zip(
                video.astype(str),
                (video % 20).astype(str),
                start,
                start + rng.uniform(1, 9, row_count),
                strict=True,
            )
        )

    rng = np.random.default_rng(0)
    videos = [Video(str(index), (), "test") for index in range(detection_count // 150)]
    ground_truth = AnnotationSet(directory, videos, sample_segments(detection_count // 10, rng))
    random_detections = sample_segments(detection_count, rng).assign(
        score=rng.random(detection_count)
    )
    return lambda: score_detections(ground_truth, random_detections)


def prepare_feature_extraction(duration_seconds: int, directory: Path) -> Callable:
    """Return a step that extracts one video with a one-block model, to measure streaming cost."""
    from twoview.backbones.checkpoints import write_weights_file
    from twoview.backbones.vit import ViT
    from twoview.features.extraction import extract

    write_weights_file(directory / "vit.safetensors", ViT(64, depth=1).state_dict(), {})
    write_video(
        directory / "long.mp4",
        (np.full((240, 320, 3), i % 256, np.uint8) for i in range(5 * duration_seconds)),
        fps=5,
    )
    return lambda: extract(
        directory / "long.mp4", directory / "out", str(directory / "vit.safetensors")
    )


def _measure_step(prepare: Callable, size: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TWOVIEW_CACHE"] = directory
        step = prepare(size, Path(directory))
        start_time = time.perf_counter()
        step()
        seconds = time.perf_counter() - start_time
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{size:,}: {seconds:.2f} s, {peak_kib / 2**20:.2f} GiB"


if __name__ == "__main__":
    sizes_by_workload = {
        prepare_dataset_loading: (13_000, 130_000),
        prepare_guef_inference: (2_600, 26_000),
        prepare_detection_scoring: (30_000, 300_000),
        prepare_feature_extraction: (60, 3600),
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for prepare, input_sizes in sizes_by_workload.items():
            print(
                prepare.__name__.removeprefix("prepare_"),
                *(pool.apply(_measure_step, (prepare, size)) for size in input_sizes),
                sep=" | ",
                flush=True,
            )
