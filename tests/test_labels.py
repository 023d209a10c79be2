"""Annotation formats: tool exports, custom tables and invalid files."""

import contextlib
import json
import math
import os

import numpy as np
import pytest
from conftest import SHARED_DIRECTORY, run_cli
from hypothesis import given
from test_readers import assert_valid_segments, byte_mutations, mutate_bytes

from twoview.cli import parse_label_settings, parse_settings
from twoview.core.environment import validate_settings
from twoview.core.errors import TwoviewError
from twoview.core.storage import read_json
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.data.formats.activitynet import read_annotations
from twoview.experiment import train
from twoview.video.writing import write_video
from twoview.workflows.validation import InspectionSettings, load_annotations, tabulate_annotations

EXPECTED_PATH = SHARED_DIRECTORY / "labels/expected.json"
SHARED_CASES = read_json(EXPECTED_PATH) if EXPECTED_PATH.exists() else {"absent": {}}


def load_annotation_rows(data_directory, *arguments):
    """Return the [video, label, start, end] rows, and the subset of each video."""
    table = tabulate_annotations(
        load_annotations(
            data_directory, validate_settings(InspectionSettings, parse_settings(list(arguments)))
        )
    )
    table = table.astype(object).where(table.notna(), None)
    return [
        [
            row.video.rpartition("/")[2].removesuffix(".mp4"),
            row.label,
            *(time and round(time, 2) for time in (row.start, row.end)),
        ]
        for row in table.itertuples()
    ], dict(zip(table["video"].str.rpartition("/")[2], table["subset"], strict=True))


@pytest.mark.parametrize("name", SHARED_CASES)
def test_load_annotations_matches_each_shared_case(shared_directory, name):
    case = SHARED_CASES[name]
    try:
        rows, subsets = load_annotation_rows(
            shared_directory / "labels" / name, *case.get("settings", [])
        )
    except TwoviewError as error:
        assert (case.get("refuse") or case["or_refuse"]) in str(error).replace(name, "")
        return
    expected = [[video.removesuffix(".mp4"), *fields] for video, *fields in case["marks"]]
    assert sorted(rows, key=lambda row: (row[0], row[2] or 0, row[1])) == sorted(
        expected, key=lambda row: (row[0], row[2] or 0, row[1])
    )
    assert subsets == case.get("subsets", subsets)


# Each document annotates `nod` from 1 to 2.5 s in `take 1.mp4`.
BORIS_PROJECT = {
    "behaviors_conf": {"0": {"type": "State event", "code": "nod"}},
    "observations": {
        "live": {"type": "LIVE", "events": [[1, "", "nod", "", ""]]},
        "one": {
            "type": "MEDIA",
            "file": {"1": ["C:\\x\\take 1.mp4"]},
            "time offset": -0.5,
            "events": [[2, "", "nod", "", ""], [0.5, "", "nod", "", ""]],
        },
    },
}
ELAN_DOCUMENT = """<ANNOTATION_DOCUMENT VERSION="3.0" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
xsi:noNamespaceSchemaLocation="x"><HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///a.wav"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///x/take%201.mp4" TIME_ORIGIN="500"/></HEADER><TIME_ORDER>
<TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="500"/><TIME_SLOT TIME_SLOT_ID="ts2" TIME_VALUE="2000"/>
</TIME_ORDER><TIER TIER_ID="phase"><ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a1"
TIME_SLOT_REF1="ts1" TIME_SLOT_REF2="ts2"><ANNOTATION_VALUE>stroke</ANNOTATION_VALUE>
</ALIGNABLE_ANNOTATION></ANNOTATION></TIER><TIER TIER_ID="head" PARENT_REF="phase"><ANNOTATION>
<REF_ANNOTATION ANNOTATION_ID="a2" ANNOTATION_REF="a1"><ANNOTATION_VALUE>nod</ANNOTATION_VALUE>
</REF_ANNOTATION></ANNOTATION></TIER></ANNOTATION_DOCUMENT>"""
LABEL_STUDIO_RESULT = {"value": {"ranges": [{"start": 25, "end": 60}], "timelinelabels": ["nod"]}}
LABEL_STUDIO_TASK = {
    "data": {"clip": "/data/upload/7/0123abcd-take%201.mp4"},
    "annotations": [
        {"completed_by": {"id": 1}, "result": [LABEL_STUDIO_RESULT]},
        {"completed_by": 2, "result": [], "was_cancelled": True},
    ],
}
VIA_PROJECT = {
    "project": {"vid_list": ["1"]},
    "attribute": {"1": {"aname": "act", "options": {}}},
    "file": {"1": {"fname": "take 1.mp4"}},
    "view": {"1": {"fid_list": [1]}},
    "metadata": {"m": {"vid": "1", "z": [1, 2.5], "xy": [], "av": {"1": "nod"}}},
}
FORMAT_CASES = [
    ("study.boris", json.dumps(BORIS_PROJECT), []),
    (
        "export.tsv",
        "Observation id\tSource\tStart time\tSubject\tBehavior\tStart (s)\tStop (s)\t"
        "Media file name\n"
        "o\tplayer #1:/x/take 1.mp4|player #2:/x/side.mp4\t"
        "2020-01-01\tAnn\tnod\t1,0\t2,5\tNot found\n",
        [],
    ),
    ("one.eaf", ELAN_DOCUMENT, ["raters=head"]),
    ("tasks.json", json.dumps([LABEL_STUDIO_TASK]), ["label_fps=24"]),
    ("via.json", json.dumps(VIA_PROJECT), []),
    ("take 1.txt", "1,000000\t2,500000\tnod\r\n\\\t10\t20\r\n", []),
    ("take 1.en.srt", "1\r\n00:00:01,000 --> 00:00:02,500\r\n<i>nod</i>\r\n", []),
    ("metadata.jsonl", '{"file_name": "take 1.mp4", "label": ["nod"], "start": 1, "end": 2.5}', []),
    ("nested/annotations.csv", "video,label,onset,duration\ntake 1,nod,1,1.5\n", []),
    ("ms.csv", "video,label,start (ms),end (ms)\ntake 1,nod,1000,2500\n", ["times=milliseconds"]),
    ("frames.csv", "video,label,start_frame,end_frame\ntake 1,nod,10,25\n", ["times=frames"]),
    (
        "custom.csv",
        "Wer;Was;Von;Bis\ntake 1;nod;1;2,5\n",
        ["columns=video:wer,label:was,start:von,end:bis"],
    ),
    (
        "two.csv",
        "video,label,start,end,coder\ntake 1,nod,1,2.5,A\ntake 1,nod,1,3,B\n",
        ["raters=A"],
    ),
]


@pytest.fixture
def data_directory(tmp_path):
    write_video(tmp_path / "videos/take 1.mp4", [np.zeros((16, 16, 3), np.uint8)] * 40, fps=10)
    (tmp_path / "nested").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text", "arguments"), FORMAT_CASES, ids=[file[0] for file in FORMAT_CASES]
)
def test_each_format_parses_to_the_same_annotation_and_requires_its_setting(
    data_directory, name, text, arguments
):
    (data_directory / name).write_bytes(text.encode("utf-8-sig"))
    assert load_annotation_rows(data_directory, *arguments)[0] == [["take 1", "nod", 1, 2.5]]
    if arguments:
        with pytest.raises(TwoviewError, match=arguments[0].partition("=")[0] + "="):
            load_annotation_rows(data_directory)


@given(byte_mutations)
def test_fuzzed_annotation_files_parse_or_raise_twoview_error(tmp_path, mutations):
    (tmp_path / "nested").mkdir(exist_ok=True)
    for name, text, arguments in [*FORMAT_CASES, ("train.txt", "take 1.mp4 0\n", [])]:
        (tmp_path / name).write_bytes(mutate_bytes(text.encode(), mutations))
        with contextlib.suppress(TwoviewError):
            assert_valid_segments(
                discover_annotations(
                    tmp_path, [name, "take 1.mp4"], parse_label_settings(arguments)
                ).segments
            )


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("notes.md", "", [], "one directory of videos"),
        (
            "predictions.csv",
            "video,label,start,end,confidence,uncertainty\ntake 1,nod,1,2,0.9,0.1",
            [],
            "one directory",
        ),
        ("take 1.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nnod (90%)\n", [], "one directory"),
        (
            "take 1.srt",
            "".join(f"{i}\n00:00:0{i},000 --> 00:00:0{i},500\nand so on {i}\n\n" for i in range(4)),
            [],
            "speech",
        ),
        ("a.csv", "video,label,frame\ntake 1,nod,3", [], "'frame' appears to contain times"),
        ("a.csv", "video,label,start,end\ntake 1,nod,1000,2500", [], "far beyond"),
        ("a.csv", "video,label\nx/take 1.mp4,nod\ny/take 1.mp4,bow", [], "two videos"),
        ("a.csv", "video,label\ntake 1,nod", ["label_fps=25"], "label_fps: does not apply"),
        ("a.csv", "video,label\ntake 1,nod", ["columns=subset:part"], "Unknown column 'part'"),
        ("a.csv", "video,label\ntake 1,nod", ["labels=elan"], "no elan file"),
        (
            "a.boris",
            json.dumps(BORIS_PROJECT).replace('[2, "", "nod", "", ""], ', ""),
            [],
            "has no STOP",
        ),
    ],
)
def test_load_annotations_rejects_ambiguous_input_with_the_cause(
    data_directory, name, text, arguments, message
):
    (data_directory / name).write_text(text)
    with pytest.raises(TwoviewError, match=message):
        load_annotation_rows(data_directory, *arguments)


def test_cli_lists_annotations_and_scores_against_tool_formats(data_directory):
    (data_directory / "take 1.txt").write_text("1\t4.4\tnod\n0.5\t0.5\tblink\n")
    common_fields = {"video": "videos/take 1.mp4", "subset": None, "group": None}
    assert json.loads(run_cli("data", "labels", data_directory, "--json")) == [
        common_fields | {"label": "blink", "start": 0.5, "end": None},
        common_fields | {"label": "nod", "start": 1, "end": 4},
    ]
    assert "blink (1), nod (1)" in run_cli("data", "labels", data_directory)

    (data_directory / "study.boris").write_text(json.dumps(BORIS_PROJECT))
    detections = {"results": {"take 1": [{"label": "nod", "segment": [1, 2.2], "score": 1}]}}
    (data_directory / "detections.json").write_text(json.dumps(detections))
    file_arguments = [
        "--ground-truth",
        data_directory / "study.boris",
        "--predictions",
        data_directory / "detections.json",
    ]
    assert json.loads(run_cli("score", *file_arguments, "--tiou", "0.75,0.9", "--json"))["map"] == {
        "0.75": 100,
        "0.9": 0,
    }


def test_file_scan_handles_symlink_loops_and_rejects_non_utf8_names(tmp_path):
    for name, link_target in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.mp4").touch()
        (tmp_path / name / "other").symlink_to(tmp_path / link_target)
    (tmp_path / "self").symlink_to("self")
    assert len(list(list_files(tmp_path))) == 5
    (tmp_path / os.fsdecode(b"a/caf\xe9.mp4")).touch()
    with pytest.raises(TwoviewError, match=r"(?s)not UTF-8.*caf\\xe9"):
        train("gag-demo", tmp_path, tmp_path / ".run")


def test_thumos14_video_labels_are_read_from_labels_all_npy(shared_directory):
    ground_truth = read_annotations(
        shared_directory / "thumos14/annotations/Thumos14reduced-Annotations"
    )
    segment_labels = ground_truth.segments.groupby("video")["label"].agg(set)
    mismatched_subsets = [
        v.subset for v in ground_truth.videos if set(v.labels) != segment_labels[v.name]
    ]
    assert mismatched_subsets == ["val"] * 8


@pytest.mark.parametrize("name_patterns", [["v_{}"], ["{}_rgb", "{}_flow"], ["rgb/{}", "flow/{}"]])
def test_train_matches_feature_files_and_rejects_invalid_feature_rate_or_transposed_array(
    tmp_path, name_patterns
):
    rng = np.random.default_rng(0)
    rows = ["video,label,start,end"]

    def write_features(rate=1, transposed=False):
        for index in range(10):
            for name_pattern in name_patterns:
                path = tmp_path / name_pattern.format(f"x{index}")
                path.parent.mkdir(exist_ok=True)
                values = rng.random((math.ceil(rate * (40 + index)), 4))
                np.save(path, values.T if transposed else values)

    rows += [f"x{index},nod,{2 * index},{2 * index + 4}" for index in range(10)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    for overrides, message in (
        ({"rate": 0.25}, "far beyond"),
        ({"rate": 4}, "no annotation ends after"),
        ({"transposed": True}, "Transpose them"),
    ):
        write_features(**overrides)
        with pytest.raises(TwoviewError, match=message):
            train("localization", tmp_path, tmp_path / ".run")
    write_features()
    run = train("localization", tmp_path, tmp_path / ".run", steps=1, calibration_folds=0)
    assert run.record["data"]["features"]["width"] == 4 * len(name_patterns)
