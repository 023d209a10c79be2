"""The requirements of ELAN, BORIS and Label Studio for exports, and files that they wrote."""

import csv
import json
import math
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest

from twoview.core.config import LabelSettings
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.outputs.annotation_tools import FORMATS
from twoview.outputs.prediction import write_new_files
from twoview.outputs.results import Segment, Timeline
from twoview.video.writing import write_video

VIDEO_NAME = "day 1/é 50%25 #1.mp4"
PREDICTIONS = [("groom", 1.0, 2.0), ("rear", 3.0, 4.0), ("groom", 8.0, 9.0)]


@pytest.fixture
def video_path(tmp_path):
    path = tmp_path / "patient 7" / "data" / VIDEO_NAME
    write_video(path, [np.zeros((16, 16, 3), np.uint8)] * 50, fps=5)
    return path


def write_export(tool, video_path, output_directory, predictions=PREDICTIONS):
    timeline = Timeline(video_path, 10, [Segment(*row, 0.9, 0.1) for row in predictions])
    files = FORMATS[tool]({"video": timeline}, ["groom", "rear"], output_directory)
    return write_new_files(output_directory, files)[0]


def load_annotations(directory, **label_settings):
    files = list(list_files(directory))
    return discover_annotations(directory, files, LabelSettings(**label_settings))


def list_segments(annotations, video):
    segments = annotations.segments[annotations.segments["video"] == video]
    return sorted(segments[["label", "start", "end"]].round(2).itertuples(index=False, name=None))


@pytest.mark.parametrize("tool", FORMATS)
def test_export_omits_directories_above_the_project(tool, video_path):
    data_directory = video_path.parents[1]
    export_path = write_export(tool, video_path, data_directory.parent / "predictions")
    assert "patient" not in export_path.read_text(encoding="utf-8")
    shutil.move(export_path, data_directory)
    assert list_segments(load_annotations(data_directory), VIDEO_NAME) == sorted(PREDICTIONS)


@pytest.mark.parametrize("tool", FORMATS)
def test_export_resolves_sibling_video_among_duplicate_names(tool, video_path):
    data_directory = video_path.parents[1]
    shutil.copytree(video_path.parent, data_directory / "day 2")
    write_export(tool, video_path, video_path.parent / "predictions")
    assert [video.name for video in load_annotations(data_directory).videos] == [VIDEO_NAME]


@pytest.mark.parametrize(
    ("directory_name", "expected"),
    [("data", f"./{VIDEO_NAME}"), ("predictions", f"../data/{VIDEO_NAME}")],
)
def test_elan_export_has_a_vocabulary_description_and_an_unescaped_path(
    directory_name, expected, video_path
):
    export_path = write_export("elan", video_path, video_path.parents[2] / directory_name)
    document = ElementTree.parse(export_path)
    assert document.find("CONTROLLED_VOCABULARY/DESCRIPTION").text
    assert document.find("HEADER/MEDIA_DESCRIPTOR").get("RELATIVE_MEDIA_URL") == expected


def test_label_studio_export_logs_the_document_root_of_its_urls(video_path, capsys):
    document_root = video_path.parents[2].resolve()
    export_path = write_export("label-studio", video_path, document_root / "predictions")
    [task] = json.loads(export_path.read_text())
    instructions = capsys.readouterr().err
    assert "LOCAL_FILES_SERVING_ENABLED=true" in instructions
    assert f"LOCAL_FILES_DOCUMENT_ROOT={document_root}," in instructions
    assert f"Local Files source storage at {document_root / 'data'}" in instructions
    assert unquote(task["data"]["video"]) == f"/data/local-files/?d=data/{VIDEO_NAME}"


def test_boris_description_length_is_independent_of_the_prediction_count(video_path, tmp_path):
    predictions = [("groom", index / 200, (index + 0.5) / 200) for index in range(1400)]
    export_path = write_export("boris", video_path, tmp_path / "predictions", predictions)
    assert len(json.loads(export_path.read_text())["observations"]["video"]["description"]) < 60


def write_aggregated_events(path, observation, events):
    """Write `events` as BORIS exports them, with the comment of each unchanged start event."""
    comments = {event[0]: event[4] for event in observation["events"]}
    [source] = observation["file"]["1"]
    header = "Observation id,Description,Source,Behavior,Start (s),Stop (s),Comment start"
    rows = [
        ["video", observation["description"], source, label, start, end, comments.get(start, "")]
        for label, start, end in events
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (PREDICTIONS, []),
        (PREDICTIONS[1:], PREDICTIONS[1:]),
        ([*PREDICTIONS, ("[watched]", 0, 5)], PREDICTIONS[:2]),
        (
            [*PREDICTIONS[:2], ("groom", 8, 9.5), ("[watched]", 0, 2.5)],
            [PREDICTIONS[0], ("groom", 8, 9.5)],
        ),
    ],
    ids=["unchanged", "deleted", "annotated range", "edited outside the range"],
)
def test_boris_csv_export_yields_only_reviewed_events(
    events, expected, video_path, tmp_path, capsys
):
    data_directory = video_path.parents[1]
    shutil.copy(video_path, data_directory / "other.mp4")
    (data_directory / "labels.csv").write_text("video,label,start,end\nother.mp4,groom,1,2\n")
    project = json.loads(write_export("boris", video_path, tmp_path / "predictions").read_text())
    write_aggregated_events(data_directory / "events.csv", project["observations"]["video"], events)
    assert list_segments(load_annotations(data_directory), VIDEO_NAME) == sorted(expected)
    assert "omits observations without events" in capsys.readouterr().err


@pytest.fixture
def tool_directory(shared_directory):
    return shared_directory / "regressions" / "tools"


@pytest.fixture
def data_directory(tool_directory, tmp_path):
    shutil.copytree(tool_directory / "videos", tmp_path / "data" / "videos")
    (tmp_path / "data" / "corrections").mkdir()
    return tmp_path / "data"


CORRECTED_SEGMENTS = [
    ("groom", 1.28, 3.2),
    ("groom", 8, 9.6),
    ("groom", 9.6, 12),
    ("rear", 2.56, 5.12),
]
ADDED_SEGMENT = ("rear", 14, 15.52)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("boris/corrected.boris", [*CORRECTED_SEGMENTS, ADDED_SEGMENT]),
        ("boris/corrected_aggregated.csv", [*CORRECTED_SEGMENTS, ADDED_SEGMENT]),
        ("boris/corrected_tabular.csv", [*CORRECTED_SEGMENTS, ADDED_SEGMENT]),
        ("elan/corrected_a.eaf", [*CORRECTED_SEGMENTS, ADDED_SEGMENT]),
        ("label_studio/times.json", CORRECTED_SEGMENTS),
        ("label_studio/times.csv", CORRECTED_SEGMENTS),
    ],
)
def test_read_annotations_parses_files_saved_by_each_tool(
    name, expected, tool_directory, data_directory
):
    shutil.copy(tool_directory / name, data_directory / "corrections")
    assert list_segments(load_annotations(data_directory), "videos/a.mp4") == expected


def test_emptied_boris_observation_is_a_background_video(tool_directory, data_directory):
    shutil.copy(tool_directory / "boris/emptied.boris", data_directory / "corrections")
    project = json.loads((tool_directory / "boris/emptied.boris").read_text())
    [name] = [name for name in "ab" if not project["observations"][name]["events"]]
    annotations = load_annotations(data_directory)
    assert f"videos/{name}.mp4" in [video.name for video in annotations.videos]
    assert list_segments(annotations, f"videos/{name}.mp4") == []
    assert [0, math.inf] not in annotations.ignored_ranges[f"videos/{name}.mp4"].tolist()


def test_label_fps_does_not_override_the_rate_of_exported_tasks(tool_directory, data_directory):
    shutil.copy(tool_directory / "label_studio/own_a_only.json", data_directory)
    shutil.copy(tool_directory / "label_studio/times.json", data_directory / "corrections")
    annotations = load_annotations(data_directory, label_fps=24)
    assert ("groom", 8.01, 9.61) in list_segments(annotations, "videos/b.mp4")


def test_renamed_label_studio_upload_matches_its_video(tool_directory, data_directory):
    shutil.copy(tool_directory / "label_studio/own_uploads.json", data_directory)
    annotations = load_annotations(data_directory, label_fps=24)
    assert list_segments(annotations, "videos/mouse é 1.mp4") == [("rear", 14, 16)]
