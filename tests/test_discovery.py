"""Strict discovery: every file, column and rater is used, or an error names it."""

import gzip
import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from conftest import FORMAT_1_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from pympi import Eaf

from twoview.core.config import LabelSettings
from twoview.core.errors import TwoviewError
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.video.writing import write_video

SEGMENT = ("a", "nod", 1, 2.5)
TABLE = "video,label,start,end\na,nod,1,2.5\n"
FRAME_FLAGS = [int(10 <= frame < 25) for frame in range(40)]  # SEGMENT at 10 fps
FRAME_LABELS = ["nod" if flag else "background" for flag in FRAME_FLAGS]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "video.mp4"
    write_video(path, [np.zeros((16, 16, 3), np.uint8)] * 40, fps=10)
    return path


@pytest.fixture
def data_directory(tmp_path, video_path):
    """Two videos of 4 s, in directories whose names could be mistaken for classes."""
    write_files(tmp_path, dict.fromkeys(["day 1/a.mp4", "day 2/b.mp4"], video_path.read_bytes()))
    return tmp_path


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)


def discover(directory, arguments=""):
    values = dict(argument.split("=", 1) for argument in shlex.split(arguments))
    return discover_annotations(directory, list(list_files(directory)), LabelSettings(**values))


def list_rows(annotations):
    """Return (video stem, label, start, end) rows, without the times that a row lacks."""
    rows = [*annotations.annotations.itertuples(index=False), *annotations.video_level_labels]
    return sorted(
        (Path(video).stem, label, *(round(time, 3) for time in times if not np.isnan(time)))
        for video, label, *times in rows
    )


def format_rows(header, row_template, values):
    rows = [row_template.format(index=i, time=i / 10, value=v) for i, v in enumerate(values)]
    return "\n".join([*filter(None, [header]), *rows, ""])


def format_boris(observations, **fields):
    """Return a project with an observation of `a.mp4` for each (name, start, end)."""
    entries = {
        name: {
            "type": "MEDIA",
            "file": {"1": ["a.mp4"]},
            "events": [[time, "", "nod", "", ""] for time in times],
        }
        | fields
        for name, *times in observations
    }
    ethogram = {"0": {"type": "State event", "code": "nod"}}
    return json.dumps({"behaviors_conf": ethogram, "observations": entries})


def format_label_studio(values, **task_data):
    annotation = {"completed_by": 1, "result": [{"value": value} for value in values]}
    return json.dumps(
        [{"id": 1, "data": {"video": "a.mp4"} | task_data, "annotations": [annotation]}]
    )


def write_elan(path, video, tiers):
    document = Eaf()
    document.add_linked_file(f"file:///{video}.mp4", mimetype="video/mp4")
    for tier, values in tiers.items():
        document.add_tier(tier)
        for index, value in enumerate(values):
            document.add_annotation(tier, 1000 + 2000 * index, 2500 + 2000 * index, value)
    document.to_file(path)


TIMELINE_VALUE = {"ranges": [{"start": 11, "end": 25}], "timelinelabels": ["nod"]}
EQUIVALENT_FILES = {
    "a.csv": "label,start,end\nnod,1,2.5",
    "tables/labels_a.tsv": "Behaviour\tOnset\tOffset\nnod\t1\t2.5",
    "a.mp4.json": '[{"label": "nod", "start": 1, "end": 2.5}]',
    "records.jsonl": '{"video": "a", "label": "nod", "start": 1, "end": 2.5}',
    "pairs.csv": "video,behavior,event,time\na,nod,end,2.5\na,nod,Begin,1",
    "switch.csv": "video;label;start;state\na;nod;1;on\na;nod;2,5;off",
    "samples.csv": format_rows("video,time,label", "a,{time},{value}", FRAME_LABELS),
    "blanks.csv": format_rows(
        "video,time,label", "a,{time},{value}", ["nod" * f for f in FRAME_FLAGS]
    ),
    "frames.csv": format_rows("video,frame,label", "a,{index},{value}", FRAME_LABELS),
    "wide.csv": format_rows("video;frame;nod;bow", "a;{index};{value};0", FRAME_FLAGS),
    "a_labels.csv": format_rows(",background,nod", "{index},0,{value}", FRAME_FLAGS),
    "a_timed.csv": format_rows("time,nod", "{time},{value}", FRAME_FLAGS),
    "a_column.csv": format_rows("label", "{value}", FRAME_LABELS),
    "targets_inserted/a.csv": format_rows(",zone,x,nod", "{index},1,{time}5,{value}", FRAME_FLAGS),
    "groundTruth/a.txt": format_rows("", "{value}", FRAME_LABELS),
    "study.boris.gz": gzip.compress(format_boris([("one", 1, 2.5)]).encode(), mtime=0),
    "clock.boris": format_boris(
        [("one", 1001, 1002.5)],
        media_creation_date_as_offset=True,
        media_info={"media_creation_time": {"a.mp4": 1000}},
    ),
    "upper.csv": "OBSERVATION ID,SOURCE,BEHAVIOR,START (S),STOP (S)\no,player #1:a.mp4,nod,1,2.5",
    "seconds.json": format_label_studio([{"start": 1, "end": 2.5, "labels": ["nod"]}]),
    "controls.json": format_label_studio(
        [TIMELINE_VALUE, {"choices": ["blurred"]}, {"text": ["dark"]}], fps=10
    ),
    "gt.json": json.dumps(
        {
            "database": {
                "a": {"annotations": [{"label": "nod", "segment": [1, 2.5], "uncertainty": 1}]}
            }
        }
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_each_layout_parses_to_the_same_segment(data_directory, name):
    write_files(data_directory, {name: EQUIVALENT_FILES[name]})
    assert list_rows(discover(data_directory)) == [SEGMENT]


LATER_SEGMENT = ("a", "nod", 1.5, 3)
LATER_TABLE = "video,label,start,end\na,nod,1.5,3\n"
DIRECTORY_CLASSES = [("a", "day 1"), ("b", "day 2")]
POINTS = [("a", "nod", 1), ("a", "nod", 2.5)]
# The files, and the rows that result from each setting in their error message.
ADVICE_CASES = {
    "time names": (
        {"x.csv": "video,label,In,Out\na,nod,1,2.5"},
        {"columns=start:In,end:Out": [SEGMENT], "columns=start:,end:": [("a", "nod")]},
    ),
    "time names with a mapping": (
        {"x.csv": "video,label,,Bis wann\na,nod,1,2.5"},
        {"columns='start:column 3,end:Bis wann'": [SEGMENT]},
    ),
    "one time": ({"x.csv": "video,label,At\na,nod,1\na,nod,2.5"}, {"columns=time:At": POINTS}),
    "duration": (
        {"x.csv": "video,label,time,length\na,nod,1,1.5"},
        {"columns=start:time,duration:length": [SEGMENT], "columns=ignore:length": POINTS[:1]},
    ),
    "end": (
        {"x.csv": "video,label,time,until\na,nod,1,2.5"},
        {"columns=start:time,end:until": [SEGMENT]},
    ),
    "numbered times": (
        {"x.csv": "video,label,start,end,start 2,end 2\na,nod,1,2.5,3,4"},
        {"columns='ignore:start 2;end 2'": [SEGMENT]},
    ),
    "frames without times": (
        {"x.csv": format_rows("video,label", "a,nod", range(40))},
        {"columns=start:,end:": [("a", "nod")]},
    ),
    "status without a time": (
        {"x.csv": "video,label,At,Type\na,nod,1,State start\na,nod,2.5,State stop"},
        {"columns=time:At": [SEGMENT]},
    ),
    "status with other values": (
        {"x.csv": "video,label,time,Taste\na,nod,1,unten\na,nod,2.5,oben"},
        {"columns=status:Taste": [SEGMENT], "columns=ignore:Taste": POINTS},
    ),
    "status in the label": (
        {"x.csv": "video,label,time\na,nod start,1\na,nod_stop,2.5"},
        {
            "columns=status:label": [SEGMENT],
            "columns=status:": [("a", "nod start", 1), ("a", "nod_stop", 2.5)],
        },
    ),
    "two label columns": (
        {"x.csv": "video,action,event,start,end\na,nod,x,1,2.5"},
        {"columns=label:action": [SEGMENT]},
    ),
    "rater column": (
        {"x.csv": "video,label,start,end,Who\na,nod,1,2.5,Ann\na,nod,1.5,3,Bo"},
        {"columns=rater:Who raters=Ann": [SEGMENT], "columns=ignore:Who": [SEGMENT, LATER_SEGMENT]},
    ),
    "raters": (
        {"x.csv": "video,label,start,end,coder\na,nod,1,2.5,Ann\na,nod,1.5,3,Bo"},
        {"raters=Ann": [SEGMENT], "raters=all": [SEGMENT, LATER_SEGMENT]},
    ),
    "rater directories": (
        {"Ann/a.txt": "1\t2.5\tnod", "Bo/a.txt": "1.5\t3\tnod"},
        {"raters=Ann": [SEGMENT], "raters=all": [SEGMENT, LATER_SEGMENT]},
    ),
    "old copy": ({"x.csv": TABLE, "x_old.csv": LATER_TABLE}, {"raters=original": [SEGMENT]}),
    "observations": (
        {"x.boris": format_boris([("one", 1, 2.5), ("two", 1.5, 3)])},
        {"raters=one": [SEGMENT], "raters=all": [SEGMENT, LATER_SEGMENT]},
    ),
    "two formats": (
        {"x.boris": format_boris([("one", 1, 2.5)]), "y.csv": LATER_TABLE},
        {"labels=x.boris": [SEGMENT], "labels=boris": [SEGMENT]},
    ),
    "two headers": (
        {"x.csv": TABLE, "y.csv": "video,label\nb,bow"},
        {"labels=x.csv": [SEGMENT], "labels=tables": [SEGMENT, ("b", "bow")]},
    ),
    "unsupported beside a source": (
        {"x.csv": TABLE, "b.annot": "1 2"},
        {"labels=tables": [SEGMENT]},
    ),
    "unknown type": ({"scores.xyz": "1 2"}, {"labels=folders": DIRECTORY_CLASSES}),
    "pose features": (
        {"a.csv": format_rows("x,nod", "{time}5,{value}", FRAME_FLAGS)},
        {"columns=label:nod": [SEGMENT]},
    ),
    "frame rate": (
        {"a.txt": format_rows("", "{value}", FRAME_LABELS[::5] * 2)},
        {
            "label_fps=4": [("a", "nod", 0.5, 1.25), ("a", "nod", 2.5, 3.25)],
            "label_fps=10": [
                ("a", "[watched]", 0, 1.6),
                ("a", "nod", 0.2, 0.5),
                ("a", "nod", 1, 1.3),
            ],
        },
    ),
}


@pytest.mark.parametrize("name", ADVICE_CASES)
def test_suggested_setting_resolves_the_error(data_directory, name):
    files, rows_by_advice = ADVICE_CASES[name]
    write_files(data_directory, files)
    with pytest.raises(TwoviewError) as error:
        discover(data_directory)
    for advice, expected_rows in rows_by_advice.items():
        assert re.search(rf"{re.escape(advice)}[.,]", str(error.value))
        assert list_rows(discover(data_directory, advice)) == expected_rows


@pytest.mark.parametrize(
    ("files", "arguments", "message", "corrected_files", "corrected_arguments"),
    [
        (
            {"x.csv": "ID,verb,from,to\na,nod,1,2.5"},
            "",
            "columns=video:NAME,label:NAME",
            {},
            "columns=video:ID,label:verb",
        ),
        (
            {"x.csv": "Obs,label,In,Out\na,nod,10,25"},
            "columns=video:Obs",
            "columns=video:Obs,start:In,end:Out, and times=frames",
            {},
            "columns=video:Obs,start:In,end:Out times=frames",
        ),
        (
            {"x.json": format_label_studio([TIMELINE_VALUE], fps=10)},
            "label_fps=25",
            "set label_fps=0",
            {},
            "label_fps=0",
        ),
        (
            {"x.json": format_label_studio([TIMELINE_VALUE], fps=25)},
            "label_fps=10",
            "delete the field",
            {"x.json": format_label_studio([TIMELINE_VALUE])},
            "label_fps=10",
        ),
        (
            {"x.csv": format_rows("video,label", "a,{value}", FRAME_LABELS)},
            "",
            "add a 'frame' column",
            {"x.csv": EQUIVALENT_FILES["frames.csv"]},
            "",
        ),
        (
            {"x.csv": "a.mp4 1 3 0"},
            "",
            "header such as video,start,end,label",
            {"x.csv": "video,start,end,label\na.mp4,1,2.5,nod"},
            "",
        ),
        (
            {"corrections/x.csv": "video,label,start,end,coder\na,nod,1,2.5,A\na,nod,1,3,B"},
            "",
            "only one rater or tier",
            {"corrections/x.csv": TABLE},
            "",
        ),
    ],
)
def test_suggested_fix_yields_expected_segment(
    data_directory, files, arguments, message, corrected_files, corrected_arguments
):
    write_files(data_directory, files)
    with pytest.raises(TwoviewError, match=message):
        discover(data_directory, arguments)
    write_files(data_directory, corrected_files)
    assert list_rows(discover(data_directory, corrected_arguments)) == [SEGMENT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("first.anvil", '<video src="C:/x/a.mp4"/>', "first.anvil"),
        ("scores.mat", b"\0\1", "scores.mat"),
        ("annotations.zip", b"PK", "annotations.zip"),
        ("first.csv", "label,start,end\nnod,1,2", "first.csv"),
        ("a_2.csv", "label,start,end\nnod,1,2", "a_2.csv"),
        ("a.json", '{"nod": [[1, 2]]}', "a.json"),
        ("copy.csv", "video,label,start,end,confidence,uncertainty\na,nod,1,2,1,0", "copy.csv"),
        ("a_labels.json", '{"nod": [1, 2]}', "a_labels.json"),
        ("x.csv", "video,label,time,type\na,nod,1,START\na,nod,2,STOP\na,nod,3,x", "status='x'"),
        ("labels.csv", "id,label\nv1,nod\nv2,bow", "labels.csv"),
        ("notes.yaml", "- type: nod\n  start: 1\n  end: 2", "notes.yaml"),
        ("notes.txt", "a nod\nb bow", "notes.txt"),
        ("x.csv", "video,label,When\na,nod,0:01-0:02", "'When'"),
        ("x.json", '[{"video": "a", "label": "nod", "segment": [1, 2]}]', "'segment'"),
        ("x.json", '{"database": {"a": {"annotations": [{"label": "x", "start": 1}]}}}', "'start'"),
        ("x.csv", "video,label,time,status\na,nod,1,START", "has no STOP"),
        ("x.csv", "video,label,time,type\na,nod,1,START\na,nod,2,START", "row 3.*unpaired"),
        ("x.csv", "video,label,time\na,,1", "row 2: times are set but label is empty"),
        ("x.csv", "video,label,Reviewer\na,nod,Ann\na,bow,Bo", "'Reviewer'"),
        ("x.boris", format_boris([("one", 1, 2)], **{"time offset": 3}), "precedes the video"),
    ],
)
def test_error_message_contains_invalid_file_or_column_name(data_directory, name, content, message):
    write_files(data_directory, {name: content})
    with pytest.raises(TwoviewError, match=message):
        discover(data_directory)


def test_metadata_columns_and_ignored_file_types_are_accepted(data_directory, capsys):
    files = {"README.txt": "See a.mp4", "a.jpg": "", "day 1/a.json": '{"fps": 10}'}
    write_files(data_directory, files | {"weights.csv": "animal,grams\nm1,24"})
    assert list_rows(discover(data_directory)) == DIRECTORY_CLASSES
    assert "weights.csv" in capsys.readouterr().err
    table = ",video,label,width,height,duration,age,notes\n0,a,nod,4,6,4.1,3,x\n1,b,bow,5,7,4.2,9,y"
    write_files(data_directory, {"labels.csv": table})
    assert list_rows(discover(data_directory)) == [("a", "nod"), ("b", "bow")]


def test_twoview_output_files_do_not_change_annotations(data_directory, capsys):
    timelines = [
        Timeline(data_directory / "day 1/a.mp4", 4, [Segment("bow", 1, 2, 0.9, 0.1)]),
        Timeline(data_directory / "day 2/b.mp4", 4, []),
    ]
    for output_directory in (data_directory, data_directory / "results"):
        Prediction(timelines).save(output_directory, clips=True)
    for task in ("localization", "recognition"):
        shutil.copytree(FORMAT_1_DIRECTORY / task, data_directory / "runs" / task)
    capsys.readouterr()
    assert list_rows(discover(data_directory)) == DIRECTORY_CLASSES
    assert not capsys.readouterr().err
    write_files(data_directory, {"notes/metrics.json": "{}", "notes/labels.csv": TABLE})
    assert list_rows(discover(data_directory)) == [SEGMENT]


@pytest.mark.parametrize("arguments", ["labels=Ann", "labels=Ann/*.txt", "raters=Ann"])
def test_one_rater_directory_is_selected_by_path_pattern_or_name(data_directory, arguments):
    files = {"Ann/a.txt": "1\t2.5\tnod", "Ann/b.txt": "", "Bo/a.txt": "1\t3\tnod"}
    write_files(data_directory, files)
    annotations = discover(data_directory, arguments)
    assert list_rows(annotations) == [SEGMENT]
    assert len(annotations.videos) == 2


def test_worksheets_for_one_video_are_treated_as_raters(data_directory):
    workbook = openpyxl.Workbook()
    for title, end in (("Ann", 2.5), ("Bo", 3)):
        worksheet = workbook.create_sheet(title)
        worksheet.append(["video", "label", "start", "end"])
        worksheet.append(["a", "nod", 1, end])
    workbook.save(data_directory / "labels.xlsx")
    with pytest.raises(TwoviewError, match="raters=Ann"):
        discover(data_directory)
    assert list_rows(discover(data_directory, "raters=Ann")) == [SEGMENT]


def test_video_without_the_selected_tier_is_skipped_and_not_background(data_directory, capsys):
    write_elan(data_directory / "a.eaf", "a", {"Ann": ["nod"], "Bo": ["nod", ""]})
    write_elan(data_directory / "b.eaf", "b", {"Bo": ["nod"]})
    assert [video.name for video in discover(data_directory, "raters=Ann").videos] == [
        "day 1/a.mp4"
    ]
    assert "b.mp4" in capsys.readouterr().err
    with pytest.raises(TwoviewError, match="a.eaf, tier Bo.*has no value"):
        discover(data_directory, "raters=Bo")


def test_tier_with_values_in_only_some_files_is_rejected(data_directory):
    write_elan(data_directory / "a.eaf", "a", {"nod": [""]})
    write_elan(data_directory / "b.eaf", "b", {"nod": ["unsure"]})
    with pytest.raises(TwoviewError, match="b.eaf.*all set or all empty"):
        discover(data_directory)
    (data_directory / "b.eaf").unlink()
    write_elan(data_directory / "b.eaf", "b", {"nod": [""]})
    assert list_rows(discover(data_directory)) == [SEGMENT, ("b", *SEGMENT[1:])]


def test_suggested_setting_parses_sampled_rows_as_points(data_directory, capsys):
    write_files(
        data_directory, {"x.csv": format_rows("video,time,label", "a,{time},nod", range(12))}
    )
    assert list_rows(discover(data_directory)) == [("a", "nod", 0, 1.2)]
    assert "set columns=end:." in capsys.readouterr().err
    assert len(discover(data_directory, "columns=end:").points) == 12


def test_several_class_indices_require_a_label_map(data_directory):
    write_files(data_directory, {"train.txt": "a.mp4 0 1"})
    with pytest.raises(TwoviewError, match="add a label_map.txt"):
        discover(data_directory)
    write_files(data_directory, {"label_map.txt": "bow\nnod"})
    assert list_rows(discover(data_directory)) == [("a", "bow"), ("a", "nod")]


def test_frame_labels_of_features_require_label_fps_and_use_split_lists(tmp_path):
    files = {"features/a.npy": "", "features/a.json": '{"fps": 25}'}
    files["groundTruth/a.txt"] = EQUIVALENT_FILES["groundTruth/a.txt"]
    write_files(tmp_path, files | {"splits/test.split1.bundle": "a.txt"})
    with pytest.raises(TwoviewError, match="times=frames label_fps=RATE"):
        discover(tmp_path)
    annotations = discover(tmp_path, "times=frames label_fps=10")
    assert list_rows(annotations) == [SEGMENT]
    assert annotations.videos[0].subset == "test"


def test_prefixed_subset_directories_are_not_classes(tmp_path):
    write_files(tmp_path, dict.fromkeys(["k400_train/nod/a.mp4", "k400_val/bow/b.mp4"], ""))
    videos = discover(tmp_path).videos
    assert [(video.labels, video.subset) for video in videos] == [
        (("nod",), "train"),
        (("bow",), "val"),
    ]


# The file name and contents for one segment, in supported and unsupported layouts.
TEMPLATES = [
    ("{name}.csv", "video,label,start,end\n{video},{label},{start},{end}"),
    ("{name}.tsv", "File\tAction\tIn\tOut\n{video}.mp4\t{label}\t{start}\t{end}"),
    (
        "{name}.csv",
        "video,label,time,type\n{video},{label},{start},start\n{video},{label},{end},stop",
    ),
    ("{name}.csv", "video,label,time,duration\n{video},{label},{start},1"),
    ("{name}.csv", "id,verb,t0,t1\n{video}.mp4,{label},{start},{end}"),
    ("{name}.json", '[{{"video": "{video}", "label": "{label}", "start": {start}, "end": {end}}}]'),
    ("{name}.json", '{{"{video}.mp4": {{"{label}": [[{start}, {end}]]}}}}'),
    ("{name}.anvil", '<video src="{video}.mp4"/><el start="{start}" end="{end}">{label}</el>'),
    ("{name}.txt", "{video}.mp4 {start} {end} {label}"),
    ("{video}_{name}.csv", "behavior,onset,offset\n{label},{start},{end}"),
    ("{name}/{video}.txt", "{start}\t{end}\t{label}"),
    ("{name}/{video}.annot", ">{label}\n{start} {end}"),
]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(TEMPLATES), min_size=1, max_size=2),
    st.lists(
        st.tuples(
            st.sampled_from("abc"), st.sampled_from(["", "notes/", "day 1/"]), st.integers(0, 1)
        ),
        min_size=1,
        max_size=3,
    ),
    st.sets(st.sampled_from(["README.md", "notes/metrics.json", "notes/run.json", "a.png"])),
)
def test_discovery_preserves_every_annotation_or_reports_its_file(templates, entries, other_names):
    segments_by_file = {}
    files = dict.fromkeys(["day 1/a.mp4", "day 1/b.mp4", "day 2/c.mp4", *other_names], "{}")
    for index, (video, prefix, template_index) in enumerate(entries):
        name_template, text_template = templates[template_index % len(templates)]
        segment = {"video": video, "label": f"class{index}", "start": index + 2, "end": index + 3}
        name = prefix + name_template.format(name=("ann", "bo", "cy")[index], video=video)
        files[name] = text_template.format(**segment)
        segments_by_file[name] = tuple(segment.values())
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), files)
        try:
            rows = list_rows(discover(Path(directory)))
        except TwoviewError as error:
            assert any(name in str(error) for name in segments_by_file)
        else:
            assert rows == sorted(segments_by_file.values())
