"""Exporting predictions to annotation tools, and merging the corrections into the annotations."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import INJECTION_STRING, run_cli
from pympi import Eaf

from twoview.core.config import LabelSettings
from twoview.core.errors import TwoviewError
from twoview.data.annotation_set import (
    ANNOTATED_RANGE,
    Video,
)
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.experiment import train
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import ClassScore, ClipLabel, Segment, Timeline
from twoview.reports.summary import create_run_report
from twoview.video.writing import write_video

TOOLS = ["boris", "elan", "label-studio"]
PREDICTED_SEGMENTS = [
    ("fall", 1.0, 3.0),
    (INJECTION_STRING, 2.0, 4.4),
    ("fall", 3.0, 5.2),
    ("坐る; a|b", 8.0, 9.0),
]


def load_annotations(directory, **label_settings):
    return discover_annotations(
        directory, list(list_files(directory)), LabelSettings(**label_settings)
    )


def list_segments(annotations, video):
    segments = annotations.segments[annotations.segments["video"] == video]
    return sorted(segments[["label", "start", "end"]].itertuples(index=False, name=None))


@pytest.fixture
def data_directory(tmp_path):
    for name in ("day 1/a é.mp4", "day 2/a é.mp4", "old.mp4"):
        write_video(tmp_path / "data" / name, [np.zeros((16, 16, 3), np.uint8)] * 50, fps=5)
    return tmp_path / "data"


def export_predictions(data_directory, tool):
    segments = [Segment(*segment, 0.9, 0.1) for segment in PREDICTED_SEGMENTS]
    timelines = [Timeline(path, 10, segments) for path in sorted(data_directory.glob("day*/*.mp4"))]
    return Prediction(timelines).save(data_directory / "exports", tool)


def correct_first_video(directory, tool):
    """Edit the export as `tool` would: delete the first fall, and annotate only 0 to 6 s."""
    if tool == "boris":
        path = directory / "predictions.boris"
        project = json.loads(path.read_text())
        events = next(iter(project["observations"].values()))["events"]
        del events[0]
        events.remove([3, "", "fall", "", "", 15])
        events += [[time, "", ANNOTATED_RANGE, "", "", 5 * time] for time in (0, 6)]
        path.write_text(json.dumps(project))
    elif tool == "elan":
        path = min(directory.glob("*.eaf"))
        document = Eaf(path)
        document.remove_annotation("actions", 1500)
        document.add_annotation(ANNOTATED_RANGE, 0, 6000)
        document.to_file(path)
    else:
        tasks = json.loads((directory / "label-studio-tasks.json").read_text())
        annotated_range = {
            "value": {"timelinelabels": [ANNOTATED_RANGE], "ranges": [{"start": 1, "end": 30}]}
        }
        result = [*tasks[0]["predictions"][0]["result"][1:], annotated_range]
        completed_tasks = [
            tasks[0] | {"annotations": [{"completed_by": 1, "result": result}]},
            tasks[1] | {"annotations": []},
        ]
        (directory / "project-1-at-today.json").write_text(json.dumps(completed_tasks))


@pytest.mark.parametrize("tool", TOOLS)
def test_tool_export_round_trips_the_annotations(data_directory, tool, capsys):
    assert export_predictions(data_directory, tool) == export_predictions(
        data_directory, tool
    )  # the export is idempotent
    for setting in ("auto", tool):
        annotations = load_annotations(data_directory, labels=setting)
        assert (
            list_segments(annotations, "day 1/a é.mp4")
            == list_segments(annotations, "day 2/a é.mp4")
            == sorted(PREDICTED_SEGMENTS)
        )
        assert "own predictions" in capsys.readouterr().err


@pytest.mark.parametrize("tool", TOOLS)
def test_corrections_merge_only_within_reviewed_ranges(data_directory, tool):
    rows = [
        "old,Fall,1,2",
        *(f"day 1/a é,{row}" for row in ("Fall,1.1,2.9", "trip,5,6", "[watched],0,2")),
    ]
    (data_directory / "labels.csv").write_text(
        "\n".join(["video,label,start,end", *rows]), encoding="utf-8"
    )
    export_predictions(data_directory, tool)
    assert len(load_annotations(data_directory).segments) == 3
    correct_first_video(data_directory / "exports", tool)
    annotations = load_annotations(data_directory)
    assert [video.name for video in annotations.videos] == ["day 1/a é.mp4", "old.mp4"]
    assert list_segments(annotations, "day 1/a é.mp4") == [
        (INJECTION_STRING, 2, 4.4),
        ("Fall", 3, 5.2),
        ("trip", 5, 6),
    ]
    assert annotations.ignored_ranges["day 1/a é.mp4"].tolist() == [[6, math.inf]]
    assert len(load_annotations(data_directory, corrections="none").segments) == 3
    if tool != "label-studio":  # Label Studio saves to a different file
        with pytest.raises(TwoviewError, match="exist, and differ"):
            export_predictions(data_directory, tool)


@pytest.mark.parametrize("tool", TOOLS)
def test_clip_label_round_trips_through_each_tool(data_directory, tool):
    for day in data_directory.glob("day*"):
        shutil.rmtree(day)
    Prediction(
        [ClipLabel(data_directory / "old.mp4", [ClassScore(INJECTION_STRING, 1)], [], 0)]
    ).save(data_directory / "exports", tool)
    assert load_annotations(data_directory).videos == [Video("old.mp4", (INJECTION_STRING,))]


def test_corrections_table_is_loaded_from_the_directory_or_the_setting(data_directory, tmp_path):
    (data_directory / "labels.csv").write_text("id,type,from,to\nold,fall,1000,2000\n")
    corrections_path = tmp_path / "more.csv"
    corrections_path.write_text(
        "video,label,start,end\nold,fall,1.2,2\nday 2/a é,,,\n", encoding="utf-8"
    )
    label_settings = {"columns": "video:id,label:type", "times": "milliseconds"}
    explicit_annotations = load_annotations(
        data_directory, corrections=str(corrections_path), **label_settings
    )
    (data_directory / "corrections").mkdir()
    shutil.move(corrections_path, data_directory / "corrections")
    for annotations in (explicit_annotations, load_annotations(data_directory, **label_settings)):
        assert list_segments(annotations, "old.mp4") == [("fall", 1.2, 2)]
        assert annotations.count_annotations()["empty videos"] == 1
    with pytest.raises(TwoviewError, match="corrections=nowhere: no such"):
        load_annotations(data_directory, corrections="nowhere", **label_settings)


def test_retraining_preserves_test_subset_and_reports_score_difference(feature_directory, tmp_path):
    data_directory = shutil.copytree(
        feature_directory, tmp_path / "data", ignore=shutil.ignore_patterns("gt.json")
    )
    annotation_table = load_annotations(feature_directory).segments
    is_initial = annotation_table["video"].isin(annotation_table["video"].unique()[:16])
    annotation_table[is_initial].to_csv(data_directory / "labels.csv", index=False)
    settings = {"calibration_folds": 0, "members": 1, "test_share": 0.4}
    baseline_run = train("localization", data_directory, tmp_path / "runs/1", steps=1, **settings)
    (data_directory / "corrections").mkdir()
    annotation_table[~is_initial].to_csv(data_directory / "corrections/more.csv", index=False)
    with pytest.raises(TwoviewError, match="add after="):
        train("localization", data_directory, baseline_run.folder, steps=1, **settings)

    retrained_run = train(
        "localization",
        data_directory,
        tmp_path / "runs/2",
        steps=150,
        after=baseline_run.folder,
        **settings,
    )
    baseline_split, retrained_split = (
        run.table("split").groupby("subset")["video"].agg(set)
        for run in (baseline_run, retrained_run)
    )
    assert baseline_split["test"] == retrained_split["test"]
    assert baseline_split["train"] < retrained_split["train"]
    comparison = retrained_run.metrics["comparison"]
    assert [comparison["before"], comparison["after"]] == pytest.approx(
        [run.metrics["map_avg"] for run in (baseline_run, retrained_run)], abs=0.1
    )
    assert comparison["after"] - comparison["before"] > comparison["margin"]
    assert "may be seed noise" in str(create_run_report(retrained_run))
    implicit_baseline_run = train(
        "localization", data_directory, tmp_path / "runs/3", steps=1, **settings
    )
    assert implicit_baseline_run.metrics["comparison"]["run"] == "1"


def test_recognition_retraining_is_compared_with_the_baseline_run(clip_directory, tmp_path):
    settings = {"weights": "random", "size": 32, "folds": 3}
    baseline_run = train("recognition", clip_directory, tmp_path / "1", **settings)
    arguments = [f"{name}={value}" for name, value in settings.items()]
    output = run_cli(
        "train",
        "recognition",
        "--data",
        clip_directory,
        "--out",
        tmp_path / "2",
        f"after={baseline_run.folder}",
        "split_seed=7",
        *arguments,
    )
    assert "on the 18 videos that both held out" in output
    assert "(+0.0; ± 0.0, no significant change)" in output
    assert pd.read_csv(tmp_path / "2/split.csv").equals(baseline_run.table("split"))
