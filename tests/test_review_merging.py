"""The invariants of merging review files into a dataset's annotations."""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pympi import Eaf
from review_helpers import (
    is_annotated,
    list_video_events,
    load_annotations,
    pad_event,
    write_review,
)

from twoview.core.errors import TwoviewError
from twoview.data.held_out import create_ground_truth, find_assisted_videos
from twoview.data.video_identity import compute_review_digest
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.video.writing import write_video

FALL = ("fall", 10, 15)
EARLIER_HEADER = "video,label,start,end,twoview_rejected,twoview_review"


def create_dataset(directory, events=()):
    """Write `a.mp4` with `events`, and the annotated `other.mp4`. Return the path of `a.mp4`."""
    for name in ("a.mp4", "other.mp4"):
        (directory / name).write_text(name)
    rows = [["a.mp4", *pad_event(event)] for event in events] + [["other.mp4", "sit", 1, 2]]
    lines = [",".join("" if cell is None else str(cell) for cell in row) for row in rows]
    (directory / "labels.csv").write_text("\n".join(["video,label,start,end", *lines]))
    return directory / "a.mp4"


def write_earlier_review(path, rows, saved_at="2027-01-08T10:00:00Z"):
    """Write a review as the last release did. Each row is `label,start,end,rejected label`."""
    path.write_text("\n".join([EARLIER_HEADER, *(f"a.mp4,{row},{saved_at}" for row in rows)]))


def load_events(directory, **label_settings):
    return list_video_events(load_annotations(directory, **label_settings), "a.mp4")


def test_review_of_another_video_with_the_same_name_is_an_error(tmp_path, capsys):
    video = create_dataset(tmp_path, [FALL])
    video.write_text("Tuesday")
    write_review(tmp_path / "review.csv", video, [("added", ("sit", 1, 2), None)])
    video.write_text("Monday")
    with pytest.raises(TwoviewError, match="review.csv: reviews a.mp4.*has other contents"):
        load_annotations(tmp_path)
    assert load_events(tmp_path, allow_missing=True) == [FALL]
    assert "Skipped" in capsys.readouterr().err
    review_path = tmp_path / "review.csv"
    digest = review_path.read_text().splitlines()[1].split(",")[8]
    review_path.write_text(review_path.read_text().replace(digest, ""))
    assert load_events(tmp_path) == [FALL, ("sit", 1, 2)]


@pytest.mark.parametrize("transform", [str.upper, lambda header: header.replace("_", " ").title()])
def test_review_header_is_parsed_in_any_letter_case(tmp_path, transform):
    review_path = tmp_path / "review.csv"
    write_review(review_path, create_dataset(tmp_path, [FALL]), [("deleted", None, FALL)])
    header, _, rows = review_path.read_text().partition("\n")
    review_path.write_text(f"{transform(header)}\n{rows}")
    assert load_events(tmp_path) == []


def test_review_resolves_duplicate_and_renamed_videos_by_digest(tmp_path):
    for card in ("monday", "tuesday"):
        video = tmp_path / card / "DCIM/100GOPRO/GX01.mp4"
        video.parent.mkdir(parents=True)
        video.write_text(card)
        write_review(tmp_path / f"{card}.csv", video, [("added", (card, 1, 2), None)])
    video.rename(tmp_path / "renamed.mp4")
    assert load_annotations(tmp_path).segments[["video", "label"]].to_numpy().tolist() == [
        ["monday/DCIM/100GOPRO/GX01.mp4", "monday"],
        ["renamed.mp4", "tuesday"],
    ]


def test_review_of_identical_copies_requires_a_path(tmp_path):
    for day in ("1", "2"):
        (tmp_path / day).mkdir()
        (tmp_path / day / "a.mp4").write_text("same")
    path = tmp_path / "review.csv"
    write_review(path, tmp_path / "2/a.mp4", [("added", FALL, None)])
    with pytest.raises(TwoviewError, match="identical copies"):
        load_annotations(tmp_path)
    path.write_text(path.read_text().replace("a.mp4", "2/a.mp4"))
    assert list_video_events(load_annotations(tmp_path), "2/a.mp4") == [FALL]


def test_review_of_a_video_applies_to_its_features(tmp_path, capsys):
    video = tmp_path / "a.mp4"
    video.write_text("video")
    write_review(tmp_path / "data/review.csv", video, [("added", FALL, None)])
    np.save(tmp_path / "data/a.npy", np.zeros((4, 2)))
    assert list_video_events(load_annotations(tmp_path / "data"), "a.npy") == [FALL]
    assert "matched to a.npy by name" in capsys.readouterr().err
    (tmp_path / "data/a.npy").rename(tmp_path / "data/b.npy")
    metadata = {"twoview_features": 1, "digest": compute_review_digest(video).partition(":")[2]}
    (tmp_path / "data/b.json").write_text(json.dumps(metadata))
    assert list_video_events(load_annotations(tmp_path / "data"), "b.npy") == [FALL]


@pytest.mark.parametrize("is_earlier_release", [False, True])
@pytest.mark.parametrize(
    "events", [[FALL], [("fall", 13), ("fall", 14), ("fall", 16)], [("fall",)]], ids=str
)
def test_rejected_prediction_preserves_annotations(tmp_path, events, is_earlier_release):
    video = create_dataset(tmp_path, events)
    if is_earlier_release:
        write_earlier_review(tmp_path / "review.csv", ["[watched],12.5,17,fall"])
    else:
        decisions = [("rejected", None, ("fall", 12.5, 17)), ("rejected", None, FALL)]
        write_review(tmp_path / "review.csv", video, decisions, [(10, 17)])
    assert load_events(tmp_path) == events


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_accepted_prediction_does_not_shorten_an_annotation(tmp_path, is_earlier_release):
    video = create_dataset(tmp_path, [("fall", 10, 50)])
    if is_earlier_release:
        write_earlier_review(tmp_path / "review.csv", ["fall,10,23,", "[watched],10,23,"])
    else:
        write_review(tmp_path / "review.csv", video, [("accepted", ("fall", 10, 23), None)])
    assert load_events(tmp_path) == [("fall", 10, 50)]


def test_undo_in_legacy_review_file_preserves_annotation(tmp_path):
    create_dataset(tmp_path, [FALL])
    write_earlier_review(tmp_path / "z.csv", ["fall,10,15.2,", "sit,20,22,"])
    rows = ["[watched],10,15.2,fall", "[watched],20,22,sit"]
    write_earlier_review(tmp_path / "y.csv", rows, "2027-01-08T11:00:00Z")
    assert load_events(tmp_path) == [FALL]


def test_implicit_rejection_of_matching_segment_logs_warning(tmp_path, capsys):
    create_dataset(tmp_path, [FALL])
    write_earlier_review(tmp_path / "review.csv", ["[watched],10,15.2,fall"])
    assert load_events(tmp_path) == []
    assert "removes 'fall' 10-15 s of the base annotations" in capsys.readouterr().err


def test_undecided_interval_in_legacy_review_file_is_not_background(tmp_path):
    create_dataset(tmp_path)
    write_earlier_review(tmp_path / "review.csv", ["fall,12,14,", "[watched],20,25,sit"])
    annotations = load_annotations(tmp_path)
    assert list_video_events(annotations, "a.mp4") == [("fall", 12, 14)]
    assert not any(is_annotated(annotations, "a.mp4", time) for time in (5, 11, 22, 40))


def test_segment_for_video_level_label_does_not_annotate_remaining_time(tmp_path):
    video = create_dataset(tmp_path, [("fall",)])
    write_review(tmp_path / "review.csv", video, [("accepted", FALL, None)], [(9, 16)])
    annotations = load_annotations(tmp_path)
    assert annotations.ignored_ranges["a.mp4"].tolist() == [[0, 9], [16, np.inf]]
    assert list_video_events(create_ground_truth(annotations), "a.mp4") == [("fall",)]


@pytest.mark.parametrize(("action", "expected"), [("accepted", "wave"), ("assigned", "sit")])
def test_only_an_assigned_class_changes_the_label_of_a_clip(tmp_path, action, expected):
    video = create_dataset(tmp_path, [("wave",)])
    write_review(tmp_path / "review.csv", video, [(action, ("sit",), None)])
    assert load_events(tmp_path) == [(expected,)]


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_accepted_label_of_an_unlabelled_clip_is_only_for_training(tmp_path, is_earlier_release):
    for name in ("unlabelled/a.mp4", "sit/b.mp4", "wave/c.mp4"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    if is_earlier_release:
        write_earlier_review(tmp_path / "review.csv", ["sit,,,"])
    else:
        decisions = [("accepted", ("sit",), None)]
        write_review(tmp_path / "review.csv", tmp_path / "unlabelled/a.mp4", decisions)
    annotations = load_annotations(tmp_path)
    assert list_video_events(annotations, "unlabelled/a.mp4") == [("sit",)]
    assert len(create_ground_truth(annotations).videos) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("accepted", ("fall", 30, 35), None), ("rejected", None, ("fall", 30, 35))),
        (("accepted", ("fall", 30, 35), None), ("adjusted", ("sit", 30, 35), ("fall", 30, 35))),
        (("added", ("fall", 30, 35), None), ("added", ("sit", 31, 35), None)),
        (("edited", ("fall", 10, 16), FALL), ("deleted", None, FALL)),
        (("assigned", ("fall",), None), ("assigned", ("sit",), None)),
    ],
)
def test_reviewer_conflict_raises_error_until_resolved_by_new_revision(tmp_path, first, second):
    video = create_dataset(tmp_path, [FALL])
    write_review(tmp_path / "ann.csv", video, [first])
    expected = load_events(tmp_path)
    write_review(tmp_path / "bo.csv", video, [second])
    with pytest.raises(TwoviewError, match=r"ann.csv and .*bo.csv disagree on a.mp4:\n  'fall'"):
        load_annotations(tmp_path)
    write_review(tmp_path / "bo 2.csv", video, [first], session="bo", revision=2)
    assert load_events(tmp_path) == expected


@pytest.mark.parametrize("session", ["a", "z"])
def test_added_event_takes_precedence_over_another_reviewers_prediction(tmp_path, session):
    video = create_dataset(tmp_path)
    write_review(tmp_path / "m.csv", video, [("accepted", ("fall", 9, 15), None)])
    write_review(tmp_path / f"{session}.csv", video, [("added", FALL, None)])
    assert load_events(tmp_path) == [FALL]


def test_review_can_edit_annotations_from_displayed_earlier_review(tmp_path):
    video = create_dataset(tmp_path)
    write_review(tmp_path / "z.csv", video, [("accepted", FALL, None)])
    decisions = [("edited", ("sit", 10, 15), FALL)]
    write_review(tmp_path / "a.csv", video, decisions, [(0, 60)], shown=["base", "z"])
    annotations = load_annotations(tmp_path)
    assert list_video_events(annotations, "a.mp4") == [("sit", 10, 15)]
    assert [video.name for video in create_ground_truth(annotations).videos] == ["other.mp4"]


def test_correction_tables_are_reported_and_ordered_without_modification_times(tmp_path, capsys):
    create_dataset(tmp_path, [FALL])
    (tmp_path / "corrections").mkdir()
    paths = [tmp_path / f"corrections/round{index}.csv" for index in (1, 2)]
    for path, end in zip(paths, (16, 17), strict=True):
        path.write_text(f"video,label,start,end\na,fall,10,{end}\n")
    for modification_times in ((1, 2), (2, 1)):
        for path, time in zip(paths, modification_times, strict=True):
            os.utime(path, (time, time))
        assert load_events(tmp_path) == [("fall", 10, 17)]
        assert "replaces 'fall' 10-16 s of round1.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("added", "aded", "row 2: Unknown twoview_decision 'aded'"),
        (",10,15,", ",16,15,", "row 2: end=15 is less than start=16"),
        ("original_end", "other", "lacks the columns original_end"),
        (",10,15,", ",10,16,", "copies of one saved review"),
    ],
)
def test_invalid_review_file_error_contains_file_name(tmp_path, old, new, message):
    write_review(tmp_path / "a.csv", create_dataset(tmp_path), [("added", FALL, None)])
    (tmp_path / "copy.csv").write_text((tmp_path / "a.csv").read_text().replace(old, new))
    with pytest.raises(TwoviewError, match=f"copy.csv.*{message}"):
        load_annotations(tmp_path)


def test_review_saved_by_a_spreadsheet_loads(tmp_path):
    path = tmp_path / "review.csv"
    video = create_dataset(tmp_path, [("fall", 1 / 3, 15)])
    write_review(path, video, [("edited", ("Fall", 0.5, 15), ("fall", 0.3333, 15))])
    text = path.read_text().replace(",", ";").replace(";0.", ";0,")
    path.write_text(f"Checked by Ann\n\n{text}", encoding="utf-8-sig")
    assert load_events(tmp_path) == [("fall", 0.5, 15)]


@pytest.mark.parametrize("tool", ["boris", "elan"])
@pytest.mark.parametrize("has_predictions", [False, True])
def test_tool_file_is_model_assisted_only_if_it_contained_predictions(
    tmp_path, tool, has_predictions
):
    write_video(tmp_path / "a.mp4", [np.zeros((16, 16, 3), np.uint8)] * 50, fps=5)
    timeline = Timeline(tmp_path / "a.mp4", 10, [Segment("fall", 1, 2, 0.9, 0)] * has_predictions)
    Prediction([timeline], known_classes=["fall"]).save(tmp_path / "out", tool)
    if tool == "boris":
        path = tmp_path / "out/predictions.boris"
        project = json.loads(path.read_text())
        project["observations"]["a"]["events"] += [[time, "", "fall", "", ""] for time in (5, 6)]
        path.write_text(json.dumps(project))
    else:
        document = Eaf(tmp_path / "out/a.eaf")
        document.add_annotation("actions", 5000, 6000, "fall")
        document.to_file(tmp_path / "out/a.eaf")
        (tmp_path / "out/a.bak").unlink()
    annotations = load_annotations(tmp_path)
    assert ("fall", 5, 6) in list_video_events(annotations, "a.mp4")
    assert bool(find_assisted_videos(annotations)) == has_predictions


labels = st.sampled_from(["fall", "sit"])
intervals = st.tuples(st.integers(0, 30), st.integers(1, 8)).map(lambda pair: (pair[0], sum(pair)))
segments = st.tuples(labels, intervals).map(lambda pair: (pair[0], *pair[1]))
base_events = st.lists(segments | st.tuples(labels, st.integers(0, 30)), max_size=4, unique=True)


def draw_decisions(data, shown_events):
    """Draw the decisions of one save on a page that shows the annotations `shown_events`."""
    decisions = []
    for event in shown_events:
        action = data.draw(st.sampled_from([None, None, "edited", "deleted"]))
        if action:
            decisions.append((action, data.draw(segments) if action == "edited" else None, event))
    actions = st.sampled_from(["accepted", "adjusted", "rejected", "added"])
    shown_segments = [event for event in shown_events if len(event) == 3]
    predictions = segments | st.sampled_from(shown_segments) if shown_segments else segments
    for action in data.draw(st.lists(actions, max_size=3)):
        result = None if action == "rejected" else data.draw(predictions)
        original = data.draw(predictions) if action in ("adjusted", "rejected") else None
        decisions.append((action, result, original))
    return decisions


def load_with_messages(directory):
    """Return the annotations (None after a conflict), and the text of the warnings or error."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("twoview").addHandler(handler)
    try:
        return load_annotations(directory), "\n".join(messages)
    except TwoviewError as error:
        return None, str(error)
    finally:
        logging.getLogger("twoview").removeHandler(handler)


def write_history(data, directory, video, original_events):
    """Write up to three sessions of up to two saves. Return each session's last save."""
    last_saves = {}
    for session in [f"session{index}" for index in range(data.draw(st.integers(1, 3)))]:
        shown_events, shown_sources = original_events, ["base"]
        if last_saves and data.draw(st.booleans()):  # the page is written after the other reviews
            annotations, _ = load_with_messages(directory)
            if annotations is None:
                break
            shown_events = list_video_events(annotations, "a.mp4")
            shown_sources += last_saves
        for revision in range(1, 1 + data.draw(st.integers(1, 2))):
            save = draw_decisions(data, shown_events), data.draw(st.lists(intervals, max_size=2))
            path = directory / f"corrections/{session}-{revision}.csv"
            write_review(path, video, *save, session, revision, shown_sources)
            last_saves[session] = save
    return last_saves


@settings(settings.get_profile("unshrunk"), max_examples=120)
@given(base_events, st.data())
def test_review_history_preserves_edits_or_reports_every_annotation(original_events, data):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        video = create_dataset(directory, original_events)
        last_saves = write_history(data, directory, video, original_events)
        annotations, messages = load_with_messages(directory)
        paths = sorted(directory.glob("corrections/*"))
        for index, path in enumerate(reversed(paths)):
            shutil.copy(path, directory / f"copy {index}.csv")
        copied_annotations, _ = load_with_messages(directory)
    if annotations is None:
        assert len(last_saves) > 1
        assert "disagree on a.mp4:\n  '" in messages
        assert copied_annotations is None
        return
    assert annotations.annotations.equals(copied_annotations.annotations)

    decisions = [decision for decisions, _ in last_saves.values() for decision in decisions]
    changed_events = {
        original for action, _, original in decisions if action in ("edited", "deleted")
    }
    drawn_events = {result for action, result, _ in decisions if action in ("edited", "added")}
    events = set(list_video_events(annotations, "a.mp4"))
    assert set(original_events) - changed_events <= events
    for label, start, end in drawn_events - changed_events - events:
        assert f"skipped '{label}' {start}-{end} s" in messages
    results = {result for _, result, _ in decisions}
    assert events <= results | (set(original_events) - changed_events)

    if not original_events and "a.mp4" in [video.name for video in annotations.videos]:
        ranges = [bounds for _, ranges in last_saves.values() for bounds in ranges]
        for time in np.arange(0.5, 40):
            is_reviewed = any(start < time < end for start, end in ranges)
            assert is_reviewed or not is_annotated(annotations, "a.mp4", time)
    ground_truth = set(list_video_events(create_ground_truth(annotations), "a.mp4"))
    assert set(original_events) - changed_events <= ground_truth
    assert ground_truth <= drawn_events | set(original_events)
