"""Measure the top-1 gains of two views and gated agreement, with paired seeds and 95% intervals.

    python -m benchmarks.ideas DATA RUNS OUT [SEEDS]

DATA contains `ucf101/`. SEEDS is the seed count, at least 2. Every video is scored in one fold, and
finished runs are skipped. The first fold is the dataset's official split, so `figures/remake.sh`
reuses those runs.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.clips import load_annotation_table
from twoview.evaluation.comparison import measure_score_change
from twoview.evaluation.significance import MAX_BLOCK_COUNT, compute_welch_margin
from twoview.reports.writer import ReportWriter
from twoview.training.run import Run
from twoview.workflows.sweeps import create_sweep

RunsBySeed = list[list[Run]]  # indexed by seed, then fold
# Description, preset, dataset, baseline settings and treatment settings.
ABLATIONS = [
    ("Two views in place of one clip", "gag-small", "ucf101", "method=baseline", "method=nag"),
    ("Gated agreement", "gag-small", "ucf101", "method=nag", ""),
    ("Two views and gated agreement", "gag-small", "ucf101", "method=baseline", ""),
]


def create_additional_folds(data_directory: Path) -> list[pd.DataFrame]:
    """Return two annotation tables that together hold out all training videos, split by group."""
    annotation_table = load_annotation_table(data_directory)
    recording = annotation_table["video"].str.extract(r"(\w+_g\d+)")[0]
    fold_indices = recording.groupby(annotation_table["label"]).rank(method="dense") % 2
    test_masks = [
        (annotation_table["subset"] == "train") & (fold_indices == index) for index in (0, 1)
    ]
    return [
        annotation_table.assign(subset=np.where(is_test, "test", "train")) for is_test in test_masks
    ]


def train_folds(
    preset: str, data_directory: Path, condition: str, seed: int, runs_directory: Path
) -> list[Run]:
    """Return one trained run per fold; the test subsets together cover every video."""
    settings = dict(assignment.split("=") for assignment in condition.split()) | {"seed": str(seed)}
    settings["allow_missing"] = "true"
    experiments = [create_sweep(preset, data_directory, runs_directory / "papers", settings)[0]]
    for fold_number, annotation_table in enumerate(create_additional_folds(data_directory), 2):
        directory = runs_directory.resolve() / f"fold-{fold_number}"
        directory.mkdir(parents=True, exist_ok=True)
        labels_path = directory / f"{data_directory.name}.csv"
        annotation_table.to_csv(labels_path, index=False)
        experiments += create_sweep(
            preset, data_directory, directory, settings | {"labels": str(labels_path)}
        )
    return [experiment.train() for experiment in experiments]


def create_scorer(folds: list[Run]) -> tuple[list[str], Callable[[list[str]], float]]:
    """Return the source recordings, and a function that gives the top-1 of a subset of them."""
    predictions = pd.concat([run.table("predictions") for run in folds])
    source = predictions["video"].str.extract(r"(v_\w+_g\d+)")[0]
    is_correct = predictions["label"] == predictions["predicted"]
    return sorted(set(source)), lambda subset: 100 * is_correct[source.isin(subset)].mean()


def compute_seed_variances(baseline_runs: RunsBySeed, treatment_runs: RunsBySeed) -> list[float]:
    """Return each fold's contribution to the variance of the mean gain across seeds."""

    def compute_top1(run: Run) -> float:
        recordings, score_recordings = create_scorer([run])
        return score_recordings(recordings)

    baseline_scores, treatment_scores = (
        [list(map(compute_top1, folds)) for folds in condition]
        for condition in (baseline_runs, treatment_runs)
    )
    gains = np.subtract(treatment_scores, baseline_scores)
    return list((stats.sem(gains) / gains.shape[1]) ** 2)


def compute_gain(baseline_runs: RunsBySeed, treatment_runs: RunsBySeed) -> dict[str, str]:
    """Return the mean gain and its Welch interval, from jackknife and between-seed variances."""
    recordings, baseline_scorers = zip(*map(create_scorer, baseline_runs), strict=True)
    _, treatment_scorers = zip(*map(create_scorer, treatment_runs), strict=True)
    change = measure_score_change(
        recordings[0],
        lambda subset: np.mean([score(subset) for score in baseline_scorers]),
        lambda subset: np.mean([score(subset) for score in treatment_scorers]),
    )
    fold_variances = compute_seed_variances(baseline_runs, treatment_runs)
    block_count = min(MAX_BLOCK_COUNT, len(recordings[0]))
    variances = [(change["margin"] / stats.t.ppf(0.975, block_count - 1)) ** 2, *fold_variances]
    margin = compute_welch_margin(
        variances, [block_count - 1] + [len(baseline_runs) - 1] * len(fold_variances)
    )
    gain = change["after"] - change["before"]
    return {
        "Without": f"{change['before']:.1f}",
        "With": f"{change['after']:.1f}",
        "Gain": f"{gain:+z.1f}",
        "95% interval": f"{gain - margin:+z.1f} to {gain + margin:+z.1f}",
    }


if __name__ == "__main__":
    data_root, runs_directory, output_directory = map(Path, sys.argv[1:4])
    seeds = range(int(sys.argv[4]) if sys.argv[4:] else 2)
    if len(seeds) < 2:
        sys.exit("SEEDS must be at least 2 to compute a confidence interval.")
    rows = []
    for description, preset, dataset_name, *conditions in ABLATIONS:
        condition_runs = (
            [
                train_folds(preset, data_root / dataset_name, condition, seed, runs_directory)
                for seed in seeds
            ]
            for condition in conditions
        )
        rows.append(
            {
                "Idea": description,
                "Model": preset,
                "Data": dataset_name,
                **compute_gain(*condition_runs),
            }
        )
    print(ReportWriter(output_directory)("ideas", pd.DataFrame(rows)).to_markdown(index=False))
