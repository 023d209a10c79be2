"""Write review files as the review page does, and load the annotations that result."""

import csv

from twoview.core.config import LabelSettings
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.data.implicit_reviews import list_events
from twoview.data.review_files import REVIEW_COLUMNS
from twoview.data.video_identity import compute_review_digest


def pad_event(event):
    """Return the three cells of (label, start, end), any prefix of it, or None."""
    return [*(event or ()), None, None, None][:3]


def write_review(
    path, video_path, decisions=(), ranges=(), session=None, revision=1, shown=("base",)
):
    """Write a review of `video_path`. Each decision is (action, result, original)."""
    rows = [
        *decisions,
        *(("reviewed", ("[watched]", *bounds), None) for bounds in ranges),
        *(("shown", None, (source,)) for source in shown),
        ("saved", None, None),
    ]
    metadata = [compute_review_digest(video_path), session or path.stem, revision, "2027-01-10"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(REVIEW_COLUMNS)
        for action, result, original in rows:
            writer.writerow(
                [video_path.name, *pad_event(result), action, *pad_event(original), *metadata]
            )


def load_annotations(directory, **settings):
    return discover_annotations(directory, list(list_files(directory)), LabelSettings(**settings))


def list_video_events(annotations, video):
    """Return the video's annotations as sorted tuples, without their missing times."""
    events = list_events(annotations)[video]
    return sorted(tuple(value for value in event if value is not None) for event in events)


def is_annotated(annotations, video, time):
    return not any(start <= time < end for start, end in annotations.ignored_ranges[video])
