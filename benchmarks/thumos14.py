"""Train and score `guef-thumos14` at full size, on random features with the real annotations.

    python -m benchmarks.thumos14 ANNOTATIONS

ANNOTATIONS contains `Thumos14reduced-Annotations/`, `official/` and `actionformer_thumos14.json`.
The features are noise, so only time and memory are meaningful.
"""

import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from twoview.data.formats.activitynet import read_annotations
from twoview.experiment import train

LAYOUTS = {
    "joint": "Thumos14reduced-Annotations",
    "streams": "official",
    "each": "actionformer_thumos14.json",
}


def write_dataset(
    layout: str, annotation_directory: Path, data_directory: Path, feature_dim: int = 2048
) -> dict[str, float]:
    """Write random features in `layout` to `data_directory`, and return the required settings."""
    source = annotation_directory / LAYOUTS[layout]
    rng = np.random.default_rng(0)
    data_directory.mkdir(parents=True)
    if source.is_dir():
        shutil.copytree(source, data_directory / source.name, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, data_directory / source.name)
    (data_directory / "GENERATED.txt").write_text("The features are noise.\n")
    videos = read_annotations(annotation_directory / LAYOUTS["joint"]).videos
    frame_rates = {
        v.name: v.fps for v in read_annotations(annotation_directory / LAYOUTS["each"]).videos
    }
    joint_features = np.empty(len(videos), object)
    for index, video in enumerate(videos):
        if layout == "each":  # ActionFormer's 16-frame windows start at every 4th source frame
            row_count = int((video.seconds * frame_rates[video.name] - 16) / 4) + 1
        else:
            row_count = int(video.seconds / 0.64)
        values = rng.random((row_count, feature_dim), np.float32)
        if layout == "joint":
            joint_features[index] = values
            continue
        subset = "test" if video.subset == "test" else "train"
        subdirectories = (
            [f"{subset}/rgb", f"{subset}/flow"] if layout == "streams" else ["i3d_features"]
        )
        for subdirectory, stream_values in zip(
            subdirectories, np.split(values, len(subdirectories), 1), strict=True
        ):
            (data_directory / subdirectory).mkdir(parents=True, exist_ok=True)
            np.save(data_directory / subdirectory / video.name, stream_values)
    if layout == "joint":
        np.save(data_directory / "Thumos14reduced-I3D-JOINTFeatures.npy", joint_features)
    return {"snippet_seconds": 0.13333, "snippet_stride": 4} if layout == "each" else {}


def _measure_training(directory: Path, settings: dict[str, float]) -> str:
    start_time = time.perf_counter()
    run = train(
        "guef-thumos14", directory / "data", directory / "run", steps=3, evaluations=1, **settings
    )
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = time.perf_counter() - start_time
    return f"{run.metrics['videos']} videos scored, {seconds:.0f} s, {peak_gib:.1f} GiB"


if __name__ == "__main__":
    for layout in sys.argv[2:] or LAYOUTS:
        # A separate process per layout isolates its peak memory.
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            settings = pool.apply(
                write_dataset, (layout, Path(sys.argv[1]), Path(temporary_directory) / "data")
            )
            print(
                f"{layout}: {pool.apply(_measure_training, (Path(temporary_directory), settings))}",
                flush=True,
            )
