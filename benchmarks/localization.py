"""Measure the `localization` preset on its benchmarks, with one recipe throughout.

    python -m benchmarks.localization DATA RUNS [--rows NAME...] [--seeds SEED...]

DATA contains `thumos14/` (features, `segments.csv` and `points.csv`), `breakfast/`, `room/`,
`golf/`, `spliced/` and `rare-1/`. Finished runs are skipped. The scores go to `RUNS/scores.csv`.
"""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from twoview.core.intervals import compute_iou
from twoview.core.storage import read_json, write_json
from twoview.data.annotation_set import AnnotationSet
from twoview.data.detections import read_detections
from twoview.data.discovery import read_ground_truth
from twoview.evaluation.detection import score_detections
from twoview.evaluation.detection_results import DetectionResults
from twoview.evaluation.event_metrics import match_events
from twoview.experiment import train
from twoview.training.run import Run


class Row(NamedTuple):
    """A dataset directory, its training settings, and the table of its true segments."""

    dataset: str
    settings: dict[str, Any]
    segments_file: str | None = None  # None scores against the run's own ground truth


_THUMOS14_SETTINGS = {"labels": "segments.csv", "allow_missing": True}
_VIDEO_LEVEL_SETTINGS = {"supervision": "videos"}
ROWS = {
    "thumos14-segments": Row("thumos14", _THUMOS14_SETTINGS),
    "thumos14-points": Row(
        "thumos14", _THUMOS14_SETTINGS | {"labels": "points.csv"}, "segments.csv"
    ),
    "thumos14-videos": Row("thumos14", _THUMOS14_SETTINGS | _VIDEO_LEVEL_SETTINGS, "segments.csv"),
    "breakfast": Row("breakfast", {"label_fps": 15}),
    "room-segments": Row("room", {"labels": "events.csv", "folds": 4}),
    "room-points": Row("room", {"labels": "clicks.csv", "folds": 4}, "events.csv"),
    "golf": Row("golf", {"folds": 4}),
    "spliced-videos": Row("spliced", _VIDEO_LEVEL_SETTINGS),
    "rare-videos": Row("rare-1", _VIDEO_LEVEL_SETTINGS),
}


def read_true_segments(path: Path, video_names: list[str]) -> AnnotationSet:
    """Return the annotations at `path` of the videos in `video_names`."""
    ground_truth = read_ground_truth(path, video_names)
    return ground_truth.select_videos(
        [video for video in ground_truth.videos if video.name in video_names]
    )


def score_pseudo_labels(run: Run, segments_path: Path) -> dict[str, float]:
    """Return the precision and recall at tIoU 0.5 of the pseudo segments of `run`."""
    pseudo_segments = read_detections(run.folder / "pseudo_labels.json")
    segments = read_true_segments(segments_path, list(pseudo_segments["video"].unique())).segments
    pairs = pseudo_segments.reset_index().merge(segments.reset_index(), on=["video", "label"])
    ious = compute_iou(*(pairs[[f"start_{side}", f"end_{side}"]].to_numpy() for side in "xy"))
    matches = pairs[ious >= 0.5]
    return {
        "pseudo_precision": 100 * matches["index_x"].nunique() / len(pseudo_segments),
        "pseudo_recall": 100 * matches["index_y"].nunique() / len(segments),
    }


def measure_row(row: Row, seed: int, data_root: Path, run_directory: Path) -> dict[str, float]:
    """Train `row` with `seed` unless its run has finished, and return its scores."""
    data_directory = data_root / row.dataset
    start_time = time.process_time()
    run = train("localization", data_directory, run_directory, seed=seed, **row.settings)
    time_path = run_directory.with_suffix(".json")
    if not time_path.exists():
        write_json(time_path, {"cpu_minutes": (time.process_time() - start_time) / 60})
    results = DetectionResults.from_run(run)
    ground_truth = results.ground_truth
    scores = run.metrics.get("segmentation", {}) | read_json(time_path)
    if row.segments_file:
        ground_truth = read_true_segments(data_directory / row.segments_file, list(results.curves))
        scores |= score_pseudo_labels(run, data_directory / row.segments_file)
    maps = score_detections(ground_truth, results.detections).ap.mean().to_numpy()
    matched_detections = match_events(ground_truth, results.filtered_detections)
    return scores | {
        "map_0.1:0.7": maps.mean(),
        "map_0.3:0.7": maps[2:].mean(),
        "precision": 100 * matched_detections["is_correct"].mean(),
        "confidence": 100 * matched_detections["score"].mean(),
    }


def main() -> None:
    """Measure each requested row and seed, and print the means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    table = pd.DataFrame(
        {"row": name, "seed": seed}
        | measure_row(ROWS[name], seed, options.data, options.runs / name / f"seed={seed}")
        for name in options.rows
        for seed in options.seeds
    )
    table.round(2).to_csv(options.runs / "scores.csv", index=False)
    print(table.drop(columns="seed").groupby("row", sort=False).mean().round(1).to_string())


if __name__ == "__main__":
    main()
