"""The check for incomplete annotation: its error rates, and its remark in every report."""

import html
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import REPOSITORY_ROOT
from review_helpers import load_annotations

from twoview.core.config import SNIPPET_SECONDS
from twoview.core.storage import read_json
from twoview.data.annotation_set import AnnotationSet, Video, create_annotation_table
from twoview.data.detections import COLUMNS, read_detections
from twoview.data.formats.activitynet import read_activitynet
from twoview.data.synthetic import write_features
from twoview.evaluation.completeness import find_incomplete_annotation
from twoview.experiment import train
from twoview.predict import load_run
from twoview.reports.summary import create_run_report

# The duration check would reject features whose annotations all end early.
SETTINGS = {"folds": 2, "members": 1, "steps": 100, "check_durations": False}
DURATION = 300
SKIPPED_RANGES = {"after_last": (150, 300), "before_first": (0, 150)}


def create_ground_truth(rows, durations):
    table = create_annotation_table(rows)
    videos = [
        Video(name, ("nod",) if name in set(table["video"]) else (), seconds=seconds)
        for name, seconds in durations.items()
    ]
    return AnnotationSet(Path("labels.csv"), videos, table)


def simulate_results(
    seed,
    skipped_range=(0, 0),
    event_range=(0, DURATION),
    video_count=12,
    separation=3,
    burst_size=1,
    has_points=False,
):
    """Return ground truth without the events in `skipped_range`, and detections.

    Log scores of events exceed those of false alarms by `separation` standard deviations.
    """
    rng = np.random.default_rng(seed)
    durations = {f"{index}.mp4": DURATION for index in range(video_count)}
    rows, detections = [], []
    for name in durations:
        for start in rng.choice(np.arange(*event_range, 10), 12, replace=False):
            end = start + rng.uniform(2, 8)
            if not skipped_range[0] <= start < skipped_range[1]:
                times = (rng.uniform(start, end), math.nan) if has_points else (start, end)
                rows.append((name, "nod", *times))
            if separation:
                bounds = np.clip([start, end] + rng.normal(0, 0.3, 2), 0, DURATION)
                detections.append((name, "nod", *bounds, rng.normal(separation)))
        for time in rng.uniform(0, DURATION, 24 // burst_size):
            score, length = rng.normal(), rng.uniform(2, 8)
            for start in (time + 9 * np.arange(burst_size)) % DURATION:
                detections.append((name, "nod", start, min(start + length, DURATION), score))
    table = pd.DataFrame(detections, columns=COLUMNS)
    return create_ground_truth(rows, durations), table.assign(score=np.exp(table["score"]))


def find_regions(ground_truth, detections):
    return [finding["region"] for finding in find_incomplete_annotation(ground_truth, detections)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"video_count": 1},
        {"separation": 0},
        {"separation": 0, "has_points": True},
        {"separation": 1, "burst_size": 6},
        {"event_range": (0, 150)},
        {"event_range": (0, 150), "separation": 0.5, "burst_size": 6},
    ],
    ids=str,
)
def test_complete_annotation_is_reported_in_at_most_2_of_50_simulations(options):
    reports = [bool(find_regions(*simulate_results(seed, **options))) for seed in range(50)]
    assert sum(reports) <= 2


@pytest.mark.parametrize("has_points", [False, True])
@pytest.mark.parametrize("region", SKIPPED_RANGES)
def test_skipped_region_is_identified_in_at_least_9_of_10_simulations(region, has_points):
    results = [
        simulate_results(seed, SKIPPED_RANGES[region], has_points=has_points) for seed in range(10)
    ]
    assert [find_regions(*result) for result in results].count([region]) >= 9


def test_findings_are_independent_of_the_scale_of_scores():
    ground_truth, detections = simulate_results(0, SKIPPED_RANGES["after_last"])
    [finding] = find_incomplete_annotation(ground_truth, detections)
    low_scores = detections.assign(score=detections["score"] / 1024)
    assert find_incomplete_annotation(ground_truth, low_scores) == [finding]


@pytest.mark.parametrize("row", [("[watched]", 0, 150), ("[unwatched]", 150, math.inf)])
def test_time_outside_the_annotated_ranges_is_not_reported(row):
    ground_truth, detections = simulate_results(0, SKIPPED_RANGES["after_last"])
    durations = {video.name: video.seconds for video in ground_truth.videos}
    rows = [*ground_truth.annotations.to_numpy(), *((name, *row) for name in durations)]
    assert find_regions(create_ground_truth(rows, durations), detections) == []


def test_check_returns_no_findings_without_detections_times_or_background():
    ground_truth, detections = simulate_results(0, SKIPPED_RANGES["after_last"])
    assert find_regions(ground_truth, detections[:0]) == []
    assert find_regions(ground_truth.reduce_supervision("videos"), detections) == []
    dense_ground_truth = create_ground_truth([("0.mp4", "nod", 0, DURATION)], {"0.mp4": DURATION})
    assert find_regions(dense_ground_truth, detections) == []


def test_thumos14_is_reported_only_without_the_second_half_of_its_annotations(shared_directory):
    run_directory = REPOSITORY_ROOT / "figures/runs/guef-thumos14/allow_missing=True,seed=0"
    detections = read_detections(run_directory / "detections.json.gz")
    path = shared_directory / "thumos14/annotations/actionformer_thumos14.json"
    ground_truth = read_activitynet(path)
    names = set(detections["video"])
    videos = [video for video in ground_truth.videos if video.name in names]
    ground_truth = ground_truth.select_videos(videos)
    assert len(videos) > 150
    assert find_regions(ground_truth, detections) == []
    table = ground_truth.annotations
    first_half = table[table["start"] <= table.groupby("video")["start"].transform("median")]
    durations = {video.name: video.seconds for video in videos}
    ground_truth = create_ground_truth(first_half.assign(label="nod").to_numpy(), durations)
    assert find_regions(ground_truth, detections) == ["after_last"]


def write_long_features(directory, source_directory):
    """Join synthetic features in fours. Return the segments, with their video's `seconds`."""
    segments = load_annotations(write_features(source_directory, count=48)).segments
    directory.mkdir()
    tables = []
    for index, names in enumerate(itertools.batched(segments["video"].unique(), 4)):
        arrays = [np.load(source_directory / f"{name}.npy") for name in names]
        np.save(directory / f"{index}.npy", np.concatenate(arrays))
        offsets = SNIPPET_SECONDS * np.cumsum([0, *map(len, arrays)])
        for name, offset in zip(names, offsets[:-1], strict=True):
            table = segments[segments["video"] == name].copy()
            table[["start", "end"]] += offset
            tables.append(table.assign(video=f"{index}.npy", seconds=offsets[-1]))
    return pd.concat(tables, ignore_index=True)


def test_reports_identify_incomplete_annotation_and_their_advice_restores_the_scores(tmp_path):
    directory = tmp_path / "data"
    segments = write_long_features(directory, tmp_path / "source")
    first_half = segments[segments["start"] < segments["seconds"] / 2]

    def write_annotations(table):
        table.drop(columns="seconds").to_csv(directory / "labels.csv", index=False)

    def train_run(name, table):
        write_annotations(table)
        return train("localization", directory, tmp_path / name, **SETTINGS)

    run = train_run("incomplete", first_half)
    [finding] = read_json(run.folder / "metrics.json")["incomplete_annotation"]
    assert finding["region"] == "after_last"
    report = create_run_report(run)
    page = report.save(tmp_path / "report", [run]).read_text(encoding="utf-8")
    for text in (str(report), html.unescape(page)):
        assert f"may be incomplete: {finding['detections']} high-scoring detections" in text
    label, video, start, end = re.search(
        r"labeled (\S+), .* first: (\S+) from (\S+) to (\S+) s", str(report)
    ).groups()
    skipped_starts = segments.drop(first_half.index).groupby("video")["start"].get_group(video)
    assert skipped_starts.between(float(start), float(end)).all()

    last_segments = first_half.groupby("video").tail(1)
    excluded_ranges = last_segments.assign(
        label=label, start=last_segments["end"], end=last_segments["seconds"]
    )
    tables = {"excluded": pd.concat([first_half, excluded_ranges]), "annotated": segments}
    for name, table in tables.items():
        corrected_run = train_run(name, table)
        assert corrected_run.metrics["incomplete_annotation"] == []
        assert "may be incomplete" not in str(create_run_report(corrected_run))
        assert corrected_run.metrics["map_avg"] > run.metrics["map_avg"] + 10

    write_annotations(first_half)
    evaluation = load_run(corrected_run.folder).evaluate(directory)
    assert evaluation.metrics["incomplete_annotation"][0]["region"] == "after_last"
    assert "may be incomplete" in str(evaluation)
