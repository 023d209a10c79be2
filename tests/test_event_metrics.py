"""Interval operations, event metrics and calibration, against reference implementations."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twoview.core.intervals import (
    compute_iou,
    compute_overlap_duration,
    invert_intervals,
    merge_intervals,
)
from twoview.data.annotation_set import (
    ANNOTATED_RANGE,
    IGNORED_RANGE,
    AnnotationSet,
    Video,
    create_annotation_table,
)
from twoview.data.detections import COLUMNS
from twoview.data.formats.activitynet import read_activitynet, write_activitynet
from twoview.evaluation.calibration import Calibration, fit_calibration
from twoview.evaluation.event_metrics import MIN_IOU, EventMetrics

VIDEO_SECONDS = 40
interval_bounds = st.tuples(st.integers(0, 30), st.integers(1, 10)).map(
    lambda pair: (pair[0], pair[0] + pair[1])
)


def create_row_strategy(labels):
    row_strategy = st.tuples(st.sampled_from("uv"), st.sampled_from(labels), interval_bounds)
    return st.lists(row_strategy.map(lambda row: (*row[:2], *row[2])), max_size=8, unique=True)


def expand_to_seconds(intervals):
    return {second for start, end in intervals for second in range(int(start), int(end))}


def create_annotation_set(annotation_rows, seconds=VIDEO_SECONDS):
    labels = {
        video: tuple(sorted({row[1] for row in annotation_rows if row[0] == video} & set("xy")))
        for video in "uv"
    }
    return AnnotationSet(
        Path(),
        [Video(video, labels[video], "test", seconds) for video in "uv"],
        create_annotation_table(annotation_rows),
    )


@given(st.lists(interval_bounds, max_size=6), interval_bounds)
def test_interval_operations_match_set_operations(intervals, query_interval):
    array = np.reshape(intervals, (-1, 2)).astype(float)
    assert expand_to_seconds(merge_intervals(array)) == expand_to_seconds(intervals)
    assert expand_to_seconds(invert_intervals(array, 35)) == set(range(35)) - expand_to_seconds(
        intervals
    )
    assert compute_overlap_duration(array, np.array([query_interval])) == len(
        expand_to_seconds(intervals) & expand_to_seconds([query_interval])
    )


@given(
    create_row_strategy(["x", "y", ANNOTATED_RANGE, IGNORED_RANGE]), create_row_strategy(["x", "y"])
)
def test_event_metrics_match_the_reference_loop(annotation_rows, detection_rows):
    ground_truth = create_annotation_set(annotation_rows)
    detections = pd.DataFrame(
        [(*row, 1 / (2 + i)) for i, row in enumerate(detection_rows)], columns=COLUMNS
    )
    metrics = EventMetrics(ground_truth, detections, {})
    str(metrics)
    for label in metrics.events.index[:-1]:
        true_positive_count = detection_count = error_seconds = annotated_duration = 0
        for video in "uv":
            intervals_by_label = {
                row_label: [
                    annotation[2:]
                    for annotation in annotation_rows
                    if annotation[:2] == (video, row_label)
                ]
                for row_label in (label, ANNOTATED_RANGE, IGNORED_RANGE)
            }
            annotated_seconds = expand_to_seconds(
                intervals_by_label[ANNOTATED_RANGE] or [(0, VIDEO_SECONDS)]
            ) - expand_to_seconds(intervals_by_label[IGNORED_RANGE])
            unmatched_events = list(intervals_by_label[label])
            predicted_intervals = []
            for interval in (row[2:] for row in detection_rows if row[:2] == (video, label)):
                ious = [
                    compute_iou(np.array(interval), np.array(event)) for event in unmatched_events
                ]
                if is_true_positive := max(ious, default=0) >= MIN_IOU:
                    unmatched_events.pop(np.argmax(ious))
                if (
                    is_true_positive
                    or 2 * len(expand_to_seconds([interval]) & annotated_seconds)
                    >= interval[1] - interval[0]
                ):
                    true_positive_count += is_true_positive
                    detection_count += 1
                    predicted_intervals.append(interval)
            error_seconds += len(
                (
                    expand_to_seconds(predicted_intervals)
                    ^ expand_to_seconds(intervals_by_label[label])
                )
                & annotated_seconds
            )
            annotated_duration += len(annotated_seconds)
        row = metrics.events.loc[label]
        assert row["listed"] == detection_count
        assert row["precision"] == pytest.approx(
            100 * true_positive_count / detection_count if detection_count else math.nan,
            nan_ok=True,
        )
        if annotated_duration:
            assert row["frame_accuracy"] == pytest.approx(
                100 - 100 * error_seconds / annotated_duration
            )
            assert row["false_alarms_per_hour"] == pytest.approx(
                3600 * (detection_count - true_positive_count) / annotated_duration
            )
    if len(metrics.events):
        counts = metrics.confusion_matrix.to_numpy()
        assert counts[:-1].sum() == len(ground_truth.events)
        assert counts[:, :-1].sum() == len(metrics.matched_detections)


@given(
    create_row_strategy(["x", "y", ANNOTATED_RANGE]),
    st.sampled_from(["segments", "clicks", "videos"]),
)
def test_activitynet_file_round_trips_the_annotations(tmp_path, annotation_rows, supervision):
    ground_truth = create_annotation_set(annotation_rows).reduce_supervision(supervision)
    write_activitynet(tmp_path / "truth.json", ground_truth)
    reloaded = read_activitynet(tmp_path / "truth.json")
    assert reloaded.videos == ground_truth.videos
    assert sorted(map(str, reloaded.annotations.to_numpy())) == sorted(
        map(str, ground_truth.annotations.to_numpy())
    )


def test_calibration_estimates_precision_from_video_level_labels():
    """Half of the videos contain the class, so half of the false positives are in such videos."""
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.05, 0.95, 4000)
    is_true_positive = rng.random(4000) < scores**2
    video_indices = np.where(
        is_true_positive, 2 * rng.integers(50, size=4000), rng.integers(100, size=4000)
    )
    detections = pd.DataFrame(
        {
            "video": video_indices.astype(str),
            "label": "x",
            "start": 0.0,
            "end": 1.0,
            "score": scores,
        }
    )
    ground_truth = AnnotationSet(
        Path(), [Video(str(i), () if i % 2 else ("x",), seconds=60) for i in range(100)]
    )
    calibrated_detections = fit_calibration(
        ground_truth, detections, Calibration(0.5)
    ).filter_detections(detections)
    assert calibrated_detections["score"].mean() == pytest.approx(
        is_true_positive[calibrated_detections.index].mean(), abs=0.04
    )
