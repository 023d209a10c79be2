"""Properties of the detector's decoding, its pseudo segments and the segmentation metrics."""

from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twoview.data.annotation_set import AnnotationSet, Video, create_annotation_table
from twoview.evaluation.segmentation import compute_edit_score, compute_segmentation_metrics
from twoview.features.store import Features
from twoview.localization.decoding import decode_dense_segments, vote_segments
from twoview.localization.point_labels import generate_segments_from_points
from twoview.localization.targets import LocalizationSample

SEEDS = st.integers(0, 2**32)
LABEL_SEQUENCES = st.lists(st.sampled_from("abc"), min_size=1, max_size=8)


def compute_levenshtein_distance(first, second):
    if not (first and second):
        return len(first) + len(second)
    if first[0] == second[0]:
        return compute_levenshtein_distance(first[1:], second[1:])
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    return 1 + min(compute_levenshtein_distance(*pair) for pair in remainders)


def convert_frames_to_table(frame_labels):
    """Return one annotation for each frame, so that equal neighbors must be merged."""
    return create_annotation_table(
        ("video", label, index, index + 1) for index, label in enumerate(frame_labels)
    )


@given(LABEL_SEQUENCES, LABEL_SEQUENCES)
def test_edit_score_matches_the_recursive_definition(predicted, expected):
    distance = compute_levenshtein_distance(predicted, expected)
    score = compute_edit_score(np.array(predicted), np.array(expected))
    assert score == pytest.approx(1 - distance / max(len(predicted), len(expected)))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abc")), min_size=1, max_size=30))
def test_segmentation_metrics_match_a_computation_on_frames(frames):
    predicted, expected = zip(*frames, strict=True)
    videos = [Video("video", tuple(set(expected)), seconds=len(frames))]
    ground_truth = AnnotationSet(Path("labels"), videos, convert_frames_to_table(expected))
    metrics = compute_segmentation_metrics(ground_truth, convert_frames_to_table(predicted))
    assert metrics["frame_accuracy"] == pytest.approx(100 * np.mean([a == b for a, b in frames]))

    predicted_runs, expected_runs = (
        [
            (label, set(indices))
            for label, indices in groupby(range(len(frames)), labels.__getitem__)
        ]
        for labels in (predicted, expected)
    )
    matched_indices = set()
    for label, indices in predicted_runs:
        ious = [
            (label == other_label) * len(indices & other) / len(indices | other)
            for other_label, other in expected_runs
        ]
        if max(ious) >= 0.5:
            matched_indices.add(np.argmax(ious))
    f1 = 2 * len(matched_indices) / (len(predicted_runs) + len(expected_runs))
    assert metrics["f1_50"] == pytest.approx(100 * f1)


@given(SEEDS, st.integers(1, 60), st.integers(1, 9))
def test_dense_segments_partition_the_video(seed, snippet_count, temporal_stride):
    rng = np.random.default_rng(seed)
    class_scores = rng.random((snippet_count, 3)) ** 4
    labels, starts, ends, _ = decode_dense_segments(
        class_scores, np.ones((3, 3)), temporal_stride
    ).T
    assert [*starts, snippet_count] == [0, *ends]
    assert (ends > starts).all()
    assert np.diff(labels).all()


@given(SEEDS)
def test_dense_segments_are_the_most_probable_sequence(seed):
    rng = np.random.default_rng(seed)
    class_scores = rng.uniform(0.01, 1, (5, 3))
    transitions = rng.uniform(0.01, 1, (3, 3))
    expected = max(
        product(range(3), repeat=5),
        key=lambda path: (
            class_scores[range(5), path].prod() * transitions[path[:-1], path[1:]].prod()
        ),
    )
    labels, starts, ends, _ = decode_dense_segments(class_scores, transitions, 1).astype(int).T
    assert tuple(np.repeat(labels, ends - starts)) == expected


@given(SEEDS, st.integers(1, 60))
def test_voted_segments_have_a_positive_length_inside_the_video(seed, snippet_count):
    rng = np.random.default_rng(seed)
    offsets = np.exp(rng.normal(0, 2, (snippet_count, 2)))
    boundaries = rng.random((snippet_count, 2)) ** 8
    starts, ends, scores = vote_segments(rng.random(snippet_count), offsets, boundaries).T
    assert ((starts >= 0) & (starts < ends) & (ends < snippet_count + 1e-6)).all()
    assert ((scores >= 0) & (scores <= 1)).all()


@given(SEEDS, st.integers(1, 6))
def test_each_point_becomes_one_segment_that_contains_it(seed, point_count):
    rng = np.random.default_rng(seed)
    curves = rng.random((40, 2))
    labels = rng.integers(2, size=point_count)
    times = rng.uniform(0, 40, point_count)
    events = np.c_[labels, times, np.full(point_count, np.nan)]
    video = LocalizationSample(Features("example", curves), np.ones(2, bool), events)
    [labeled_video] = generate_segments_from_points([video], {0: curves})
    segment_labels, starts, ends = labeled_video.segments.T
    assert segment_labels.tolist() == labels.tolist()
    assert ((starts <= times) & (times <= ends) & (starts < ends)).all()
