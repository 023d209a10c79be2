"""Measure the `recognition` preset: accuracy, OOD rejection and the gain from unlabeled clips.

    python -m benchmarks.clips DATA RUNS

DATA contains `ucf101/` and `gestures/`. Finished runs are skipped.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from twoview.experiment import train
from twoview.predict import load_run
from twoview.presets import create_config
from twoview.recognition.dataset import load_dataset
from twoview.training.run import Run

SEEDS = range(3)
DRAWS = range(10)


def load_annotation_table(data_directory: Path) -> pd.DataFrame:
    """Return the video, label and subset of every clip in `data_directory`."""
    subsets = load_dataset(data_directory, create_config("recognition", allow_missing=True)).subsets
    videos = [sample.video for subset in subsets.values() for sample in subset]
    rows = [(str(v.path.relative_to(data_directory)), v.labels[0], v.subset) for v in videos]
    return pd.DataFrame(rows, columns=["video", "label", "subset"])


def train_on_table(
    annotation_table: pd.DataFrame, data_directory: Path, output_directory: Path, **settings: object
) -> Run:
    """Train the `recognition` preset on the clips in `annotation_table`."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    labels_path = output_directory.resolve().with_suffix(".csv")
    annotation_table.to_csv(labels_path, index=False)
    return train("recognition", data_directory, output_directory, labels=labels_path, **settings)


def format_mean_and_std(values: list[float]) -> str:
    """Format `values` as mean ± sample standard deviation."""
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}"


def measure_ood_rejection(
    annotation_table: pd.DataFrame, data_directory: Path, runs_directory: Path
) -> None:
    """For each seed, train without three random classes, and evaluate on all classes."""
    all_labels_path = runs_directory.resolve() / "everything.csv"
    annotation_table.to_csv(all_labels_path, index=False)
    scores = []
    for seed in SEEDS:
        unseen_classes = np.random.default_rng(seed).choice(
            annotation_table["label"].unique(), 3, replace=False
        )
        run = train_on_table(
            annotation_table[~annotation_table["label"].isin(unseen_classes)],
            data_directory,
            runs_directory / f"known-{seed}",
        )
        scores.append(load_run(run.folder).evaluate(data_directory, labels=all_labels_path).metrics)
    for name in ("unknown_auroc", "answered", "unknown_refused"):
        summary = format_mean_and_std([metrics[name] for metrics in scores])
        print(f"{data_directory.name}, three unseen classes: {name} {summary}")


def measure_semi_supervised_gain(
    annotation_table: pd.DataFrame,
    data_directory: Path,
    runs_directory: Path,
    labels_per_class: int,
    skewed: bool,
) -> None:
    """Train on `labels_per_class` labeled clips per class, with and without the rest as unlabeled.

    If `skewed` is true, half of the classes keep only a fifth of their unlabeled clips.
    """
    distribution = "skewed" if skewed else "even"
    scores: dict[str, list[float]] = {"none": [], "listed": []}
    for draw in DRAWS:
        training = annotation_table[annotation_table["subset"] == "train"].sample(
            frac=1, random_state=draw
        )
        index_in_class = training.groupby("label").cumcount()
        is_rare = training["label"].isin(training["label"].unique()[::2]) & skewed
        unlabeled = training[
            (index_in_class >= labels_per_class) & (~is_rare | (index_in_class % 5 == 0))
        ].assign(label="unlabelled")
        sampled_table = pd.concat(
            [
                training[index_in_class < labels_per_class],
                unlabeled,
                annotation_table[annotation_table["subset"] == "test"],
            ]
        )
        for mode, mode_scores in scores.items():
            output_directory = runs_directory / f"{labels_per_class}-{distribution}-{mode}-{draw}"
            run = train_on_table(
                sampled_table,
                data_directory,
                output_directory,
                unlabelled=mode,
                calibration_folds=0,
            )
            run.weights.unlink(missing_ok=True)  # each file includes the encoder: 60 GB in total
            mode_scores.append(run.metrics["top1"])
    lower_bound, upper_bound = stats.ttest_rel(
        scores["listed"], scores["none"]
    ).confidence_interval()
    print(
        f"{data_directory.name}, {labels_per_class} labels, {distribution}: "
        f"{format_mean_and_std(scores['none'])}, "
        f"with unlabeled clips {format_mean_and_std(scores['listed'])}; "
        f"the gain is {lower_bound:.1f} to {upper_bound:.1f}"
    )


def main(data_root: Path, runs_directory: Path) -> None:
    """Print every measurement for both datasets."""
    for data_directory in (data_root / "ucf101", data_root / "gestures"):
        dataset_runs_directory = runs_directory / data_directory.name
        annotation_table = load_annotation_table(data_directory)
        supervised_runs = [
            train_on_table(
                annotation_table, data_directory, dataset_runs_directory / f"all-{seed}", seed=seed
            )
            for seed in SEEDS
        ]
        for name in ("top1", "answered", "ece"):
            summary = format_mean_and_std([run.metrics[name] for run in supervised_runs])
            print(f"{data_directory.name}: {name} {summary}")
        measure_ood_rejection(annotation_table, data_directory, dataset_runs_directory)
        for labels_per_class, skewed in ((3, False), (10, False), (3, True)):
            measure_semi_supervised_gain(
                annotation_table, data_directory, dataset_runs_directory, labels_per_class, skewed
            )
    predictor = load_run(runs_directory / "gestures/all-0")
    ood_predictions = predictor.predict(
        sorted((data_root / "ucf101").rglob("*.avi")), timeline=False
    ).table
    print(f"gestures run rejects {100 * ood_predictions['label'].isna().mean():.1f}% of ucf101")
    [black_result] = predictor.predict(np.zeros((60, 240, 320, 3), np.uint8)).results
    print(f"gestures run, label of a black video: {black_result.label}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
