"""Measure mAP against annotated minutes, for `suggest` and for random intervals.

    python -m benchmarks.marking DATA RUNS OUT

DATA contains `room/`, and `rare-3-S/` for each seed S. The annotator is simulated from the ground
truth: every event that overlaps an interval is annotated in full, and that time counts toward the
budget. Each round doubles the budget and trains from scratch. The score on room is the mean of
leave-one-day-out cross-validation.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from twoview.core.config import SNIPPET_SECONDS
from twoview.core.intervals import compute_overlap_duration, merge_intervals
from twoview.core.plots import BLUE, ORANGE, Plot, apply_plot_style, create_panels
from twoview.data.annotation_set import ANNOTATED_RANGE
from twoview.experiment import train
from twoview.features.extraction import extract
from twoview.reports.writer import ReportWriter
from twoview.workflows.active_learning import suggest_annotations

SEEDS = (0, 1, 2)
INTERVAL_SECONDS = 16 * SNIPPET_SECONDS
BUDGET_MINUTES = {"room": (2, 4, 8, 16), "rare": (4, 8, 16, 32)}
SETTINGS = {"calibration_folds": 0, "allow_missing": True, "check_durations": False}
VideoInterval = tuple[str, float, float]


def sample_random_intervals(
    feature_directory: Path, names: list[str], seed: int
) -> Iterator[VideoInterval]:
    """Tile the videos `names` with intervals, and yield the intervals in random order."""
    durations = {
        name: len(np.load(feature_directory / f"{name}.npy")) * SNIPPET_SECONDS for name in names
    }
    intervals = [
        (name, start, min(start + INTERVAL_SECONDS, duration))
        for name, duration in durations.items()
        for start in np.arange(0, duration - 1, INTERVAL_SECONDS)
    ]
    return (intervals[i] for i in np.random.default_rng(seed).permutation(len(intervals)))


def annotate_interval(
    annotated_ranges: dict[str, np.ndarray], events: pd.DataFrame, interval: VideoInterval
) -> None:
    """Add `interval`, and the events that overlap it, to `annotated_ranges` in place."""
    name, *times = interval
    event_bounds = events[events["video"] == name][["start", "end"]].to_numpy()
    overlapping_events = event_bounds[compute_overlap_duration(np.array([times]), event_bounds) > 0]
    annotated_ranges[name] = merge_intervals(
        np.concatenate([annotated_ranges.get(name, event_bounds[:0]), [times], overlapping_events])
    )


def build_annotation_table(
    annotated_ranges: dict[str, np.ndarray], events: pd.DataFrame, test_annotations: pd.DataFrame
) -> pd.DataFrame:
    """Return the annotated ranges, the events inside them, and `test_annotations` as one table."""
    rows = [
        (name, ANNOTATED_RANGE, *times)
        for name, ranges in annotated_ranges.items()
        for times in ranges
    ]
    event_rows = [
        row[1:]
        for row in events[["video", "label", "start", "end"]].itertuples()
        if any(
            start <= row.start and row.end <= end
            for start, end in annotated_ranges.get(row.video, [])
        )
    ]
    annotations = pd.DataFrame(rows + event_rows, columns=["video", "label", "start", "end"])
    return pd.concat(
        [
            annotations.assign(subset="train"),
            test_annotations.assign(subset="test")[[*annotations, "subset"]],
        ]
    )


def simulate_annotation_rounds(
    feature_directory: Path,
    ground_truth: pd.DataFrame,
    is_test: pd.Series,
    budget_minutes: tuple,
    strategy: str,
    seed: int,
    output_directory: Path,
) -> Iterator[float]:
    """Yield the average mAP after annotating up to each of `budget_minutes`."""
    events = ground_truth[~is_test].dropna(subset="label")
    test_annotations = ground_truth[is_test]
    annotated_ranges = {}
    run_directory = None
    intervals = sample_random_intervals(
        feature_directory, sorted(set(ground_truth["video"][~is_test])), seed
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    labels_path = output_directory.resolve() / "0.csv"
    build_annotation_table(annotated_ranges, events, test_annotations).to_csv(
        labels_path, index=False
    )
    for budget in budget_minutes:
        if strategy == "suggest":
            # Request an extra minute, because suggestions may overlap events annotated in full.
            suggestions = suggest_annotations(
                feature_directory, run_directory, budget + 1, INTERVAL_SECONDS, labels=labels_path
            ).intervals
            intervals = ((path.stem, start, end) for path, start, end, _ in suggestions)
        while (
            sum(np.diff(ranges).sum() for ranges in annotated_ranges.values())
            < 60 * budget - INTERVAL_SECONDS / 2
        ):
            annotate_interval(annotated_ranges, events, next(intervals))
        annotation_table = build_annotation_table(annotated_ranges, events, test_annotations)
        labels_path = labels_path.with_stem(str(budget))
        annotation_table.to_csv(labels_path, index=False)
        if (annotation_table.query("subset == 'train'")["label"] == ANNOTATED_RANGE).all():
            yield 0  # no event has been found yet
            continue
        run = train(
            "localization",
            feature_directory,
            output_directory / str(budget),
            labels=labels_path,
            seed=seed,
            **SETTINGS,
        )
        run_directory = run.folder
        yield run.metrics["map_avg"]


def generate_splits(data_root: Path, runs_directory: Path, name: str, seed: int) -> Iterator[tuple]:
    """Yield the feature directory, ground truth and test mask of each split of dataset `name`."""
    if name == "rare":
        feature_directory = data_root / f"rare-3-{seed}"
        ground_truth = pd.read_csv(feature_directory / "labels.csv")
        yield feature_directory, ground_truth, ground_truth["subset"] == "test"
        return
    feature_directory = runs_directory / "room-features"
    extract(data_root / "room/videos", feature_directory)
    ground_truth = pd.read_csv(data_root / "room/events.csv")
    ground_truth["video"] = [Path(name).stem for name in ground_truth["video"]]
    for day in sorted(set(ground_truth["group"])):
        yield feature_directory, ground_truth, ground_truth["group"] == day


def measure_strategy(
    data_root: Path, runs_directory: Path, name: str, strategy: str, seed: int
) -> pd.DataFrame:
    """Return the mAP at each budget, averaged over the splits of dataset `name`."""
    scores = [
        list(
            simulate_annotation_rounds(
                *split,
                BUDGET_MINUTES[name],
                strategy,
                seed,
                runs_directory / f"{name}-{strategy}-{seed}-{index}",
            )
        )
        for index, split in enumerate(generate_splits(data_root, runs_directory, name, seed))
    ]
    columns = {"minutes": BUDGET_MINUTES[name], "mAP": np.mean(scores, 0)}
    return pd.DataFrame({"data": name, "way": strategy, "seed": seed, **columns})


@apply_plot_style
def plot_learning_curves(table: pd.DataFrame) -> Plot:
    """Plot mAP against annotated minutes, with one panel per dataset."""
    figure, [axes] = create_panels(1, 2, 2.2, sharey=True)
    titles = {"room": "Room: real recordings", "rare": "Rare events: rearranged UCF101 features"}
    for axis, (name, title) in zip(axes, titles.items(), strict=True):
        for strategy, color, line_style in (("suggest", BLUE, "o-"), ("random", ORANGE, "s--")):
            rows = table[(table["data"] == name) & (table["way"] == strategy)]
            scores = rows.groupby("minutes")["mAP"]
            axis.plot(scores.mean(), line_style, color=color, label=strategy)
            axis.fill_between(
                BUDGET_MINUTES[name],
                scores.min(),
                scores.max(),
                color=color,
                alpha=0.15,
                linewidth=0,
            )
        axis.set_xscale("log")
        axis.set_xticks(BUDGET_MINUTES[name], map(str, BUDGET_MINUTES[name]))
        axis.minorticks_off()
        axis.set(title=title, xlabel="Minutes annotated")
    axes[0].set(ylabel="Average mAP (band: range of 3 seeds)", ylim=(0, None))
    axes[0].legend()
    return Plot(figure, table)


if __name__ == "__main__":
    data_root, runs_directory, output_directory = map(Path, sys.argv[1:])
    cases = (
        (name, strategy, seed)
        for name in BUDGET_MINUTES
        for strategy in ("suggest", "random")
        for seed in SEEDS
    )
    table = pd.concat([measure_strategy(data_root, runs_directory, *case) for case in cases])
    ReportWriter(output_directory)("marking", plot_learning_curves(table))
    print(table.pivot_table("mAP", ["data", "way"], "minutes", aggfunc=["mean", "std"]).round(1))
