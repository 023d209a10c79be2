"""Annotation tables, dataset splits and array files, including fuzzed input."""

import contextlib
import datetime
import json
import pickle

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twoview.core import errors
from twoview.core.errors import TwoviewError
from twoview.data.annotation_set import Video
from twoview.data.arrays import read_array
from twoview.data.detections import read_detections
from twoview.data.discovery import discover_annotations
from twoview.data.file_index import list_files
from twoview.data.formats.activitynet import read_annotations
from twoview.data.groups import assign_groups, get_group
from twoview.data.splits import create_folds, split_by_group

VIDEO_FILES = ["day 1/Été.MP4", "day 1/동작.mov", "c.mp4"]
CANONICAL_CSV = """video,label,start,end
day 1/Été.MP4,serve,62.5,70
day 1/Été.MP4,smash,1,2
동작.mov,serve,0,3
c.mp4,,,
"""


def read_annotation_file(directory, name="labels.csv"):
    annotations = discover_annotations(directory, [*VIDEO_FILES, name])
    return annotations.videos, annotations.segments.to_numpy().tolist()


def parse_csv_text(directory, text):
    (directory / "labels.csv").write_bytes(text.encode())
    return read_annotation_file(directory)


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV.replace(",", ";").replace("62.5", "62,5"),
        CANONICAL_CSV.replace(",", "\t").replace("62.5", "1:02.5"),
        CANONICAL_CSV.replace(",", ", ").replace("62.5", '"0:01:02,5"'),
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("62.5", "6.25E+01"),
        "sep=,\nSpring season,,,\n,,,\n" + CANONICAL_CSV + ",,,\n",
        CANONICAL_CSV.replace("video,label,start,end", "File Name,ACTION,Start (s),End time"),
        CANONICAL_CSV.replace("day 1/Été.MP4", r"C:\Users\me\Day 1\été.mp4", 1),
        CANONICAL_CSV.replace("É", "E\u0301").replace(".mov", ""),
        CANONICAL_CSV.replace("\n", ",notes\n"),
        CANONICAL_CSV + "동작.mov,Serve,0,3\n",
    ],
)
def test_csv_variant_parses_like_the_canonical_table(tmp_path, text):
    videos, segments = parse_csv_text(tmp_path, CANONICAL_CSV)
    assert [video.labels for video in videos] == [(), ("serve", "smash"), ("serve",)]
    assert segments[0] == ["day 1/Été.MP4", "serve", 62.5, 70]
    assert parse_csv_text(tmp_path, text) == (videos, segments)


@pytest.mark.parametrize(
    "text",
    [
        "video,label,time,group\nc.mp4,serve,1:02.5,Ann\n",
        "video,label,start,end,Group ID\nc.mp4,serve,62.5,,ann\n",
        "video,label,start,end,group\nc.mp4,serve,62.5,62.5,ANN\n",
        "video,label,start,end,Time (s),group\nc.mp4,serve,,,62.5,ann\n",
    ],
)
def test_point_annotation_parses_from_each_column_layout(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text)
    annotations = discover_annotations(tmp_path, [*VIDEO_FILES, "labels.csv"])
    assert annotations.points["start"].tolist() == [62.5]
    assert annotations.count_annotations() == {"point annotations": 1}
    assert annotations.videos == [Video("c.mp4", ("serve",), group="ann")]


def test_workbook_parses_like_the_canonical_table(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About these recordings"])
    worksheet = workbook.create_sheet()
    for row in (
        ["Title"],
        ["Video", "Label", "Start", "End"],
        ["Été.mp4", "serve", datetime.time(0, 1, 2, 500_000), 70],
        ["Été.mp4", "smash", 1.0, "2"],
        [],
        ["동작", "serve", 0, 3],
        ["c.mp4"],
    ):
        worksheet.append(row)
    workbook.save(tmp_path / "Labels.XLSX")
    assert read_annotation_file(tmp_path, "Labels.XLSX") == parse_csv_text(tmp_path, CANONICAL_CSV)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("62.5", "soon", "row 2: 'soon' is not a time"),
        ("62.5", "1:75", "row 2: '1:75' is not a time"),
        ("62.5", "80", "row 2: end=70 is less than start=80"),
        ("62.5", "62,5", "row 2: expected 4 cells, got 5"),
        ("1,2", '1,"1,234"', "row 3: '1,234' could be"),
        ("smash", "", "row 3: times are set but label is empty"),
        ("smash", '"smash', "row 3: a video or label cell contains a newline"),
        ("start,end", "start (ms),end (ms)", "times=frames or milliseconds"),
        ("start,end", "start frame,end frame", "in seconds"),
        ("62.5,70", ",70", "row 2: end=70 is set but start is empty"),
        ("c.mp4,,,", "c.mp4,[watched],,", "row 5: label=.watched. requires start and end values"),
        ("video,label", "a,b", "columns="),
    ],
)
def test_invalid_table_error_contains_row_number_and_cause(tmp_path, old, new, message):
    with pytest.raises(TwoviewError, match=f"(?s)labels.csv.*{message}"):
        parse_csv_text(tmp_path, CANONICAL_CSV.replace(old, new))


def test_discovery_skips_system_files_and_rejects_multiple_annotation_sources(tmp_path):
    for name in ("a/1.mp4", "a/._1.mp4", "b/2.MOV", "b/.DS_Store", "__MACOSX/a/1.mp4", "~$x.xlsx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [v.name for v in discover_annotations(tmp_path, list(list_files(tmp_path))).videos] == [
        "a/1.mp4",
        "b/2.MOV",
    ]
    for name in ("old.csv", "new.csv"):
        (tmp_path / name).write_text(CANONICAL_CSV)
    with pytest.raises(TwoviewError, match="several sources"):
        discover_annotations(tmp_path, ["a/1.mp4", "old.csv", "new.csv"])


@pytest.mark.parametrize("annotation", [{"label": None}, {"label": "", "segment": [1, 2]}])
def test_read_annotations_rejects_a_blank_label(tmp_path, annotation):
    (tmp_path / "gt.json").write_text(
        json.dumps({"database": {"v": {"annotations": [annotation]}}})
    )
    with pytest.raises(TwoviewError, match="gt.json, video v.*is not a non-empty string"):
        read_annotations(tmp_path / "gt.json")


def test_read_annotations_rejects_an_oversized_file(tmp_path):
    with (tmp_path / "gt.json").open("wb") as file:
        file.truncate(errors.MAX_TEXT_BYTES + 1)
    with pytest.raises(TwoviewError, match="limit of 512 MiB"):
        read_annotations(tmp_path / "gt.json")


@pytest.mark.parametrize(
    ("name", "split", "expected_counts"),
    [
        ("ucf101", 1, (101, 9537, 3783)),
        ("ucf101", 2, (101, 9586, 3734)),
        ("ucf101", 3, (101, 9624, 3696)),
        *[("hmdb51", split, (51, 3570, 1530)) for split in (1, 2, 3)],
        ("haa500", 1, (500, 8000, 2000)),
    ],
)
def test_official_splits_have_the_published_counts(shared_directory, name, split, expected_counts):
    annotations = discover_annotations(
        shared_directory / name, list(list_files(shared_directory / name)), split=split
    )
    assert (
        len(annotations.classes),
        len(annotations.get_subset("train")),
        len(annotations.get_subset("test")),
    ) == expected_counts
    if name == "haa500":
        reference_lines = (
            (shared_directory / "haa500/third_party_lists/val.csv").read_text().splitlines()
        )
        assert {video.name for video in annotations.get_subset("test")} == {
            line.rpartition(",")[0] for line in reference_lines
        }


@pytest.mark.parametrize(
    "layout", ["official", "Thumos14reduced-Annotations", "actionformer_thumos14.json"]
)
def test_thumos14_layouts_have_the_published_counts(shared_directory, layout):
    ground_truth = read_annotations(shared_directory / "thumos14/annotations" / layout)
    subsets = [
        ground_truth.select_videos(ground_truth.get_subset(subset)) for subset in ("val", "test")
    ]
    assert [(len(annotations.videos), len(annotations.segments)) for annotations in subsets] == [
        (200, 3007),
        (212, 3358),
    ]


@given(
    st.lists(st.tuples(st.sets(st.sampled_from("abcd")), st.integers(0, 20)), max_size=40),
    st.floats(0.01, 0.99),
)
def test_split_by_group_returns_disjoint_groups_with_every_class_in_training(items, fraction):
    videos = [
        Video(str(i), tuple(labels), digest=f"copy {d}") for i, (labels, d) in enumerate(items)
    ]
    held_out = split_by_group(videos, fraction, seed=0)
    assert held_out == split_by_group(videos[::-1], fraction, seed=0)
    training_videos = [video for video in videos if video.name not in held_out]
    assert {c for v in training_videos for c in v.labels} == {c for v in videos for c in v.labels}
    assert not {get_group(v) for v in training_videos} & {
        get_group(v) for v in videos if v.name in held_out
    }


@given(
    st.lists(st.tuples(st.sets(st.sampled_from("ab")), st.integers(0, 9)), min_size=1, max_size=30),
    st.integers(2, 5),
)
def test_create_folds_holds_out_each_video_once_without_group_leakage(items, fold_count):
    videos = [Video(str(i), tuple(labels), group=str(g)) for i, (labels, g) in enumerate(items)]
    splits = create_folds(videos, fold_count, seed=0)
    assert len(splits) == min(fold_count, len({video.group for video in videos}))
    assert sorted(video for _, held_out in splits for video in held_out) == sorted(videos)
    for training_videos, held_out in splits:
        assert held_out
        assert not {video.group for video in held_out} & {video.group for video in training_videos}


def test_assign_groups_recovers_source_recordings_from_scenes(shared_directory):
    """UCF101 file names give the true groups, so the videos are renamed to their indices."""
    paths = sorted(shared_directory.glob("ucf101/UCF-101/*/*.avi"))
    videos = [Video(str(i), (path.parent.name,), path=path) for i, path in enumerate(paths)]
    predicted_groups = np.array([video.group for video in assign_groups(videos)])
    true_groups = np.array([path.name[:-8] for path in paths])
    predicted_pairs, true_pairs = (
        np.triu(groups[:, None] == groups, 1) for groups in (predicted_groups, true_groups)
    )
    assert predicted_pairs[true_pairs].mean() > 0.75
    assert true_pairs[predicted_pairs].mean() > 0.75


def write_pickled_array(path, value, protocol):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|O", "fortran_order": False, "shape": (2,)}
        )
        pickle.dump(value, file, protocol)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_read_array_matches_numpy_for_pickled_arrays(tmp_path, protocol):
    arrays = np.empty(2, object)
    arrays[:] = (
        np.arange(6, dtype=">f4").reshape(2, 3),
        np.asfortranarray(np.arange(12).reshape(4, 3)),
    )
    write_pickled_array(tmp_path / "a.npy", arrays, protocol)
    assert [a.tolist() for a in read_array(tmp_path / "a.npy")] == [a.tolist() for a in arrays]


def test_read_array_rejects_other_pickled_objects_without_executing_them(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    for value in (PicklePayload(), {"a": 1}):
        write_pickled_array(tmp_path / "a.npy", np.array([value, 1], object), 4)
        with pytest.raises(TwoviewError, match="a.npy.*disallowed"):
            read_array(tmp_path / "a.npy")
    assert not (tmp_path / "executed").exists()


# Fuzzing: each input must give a valid result or raise TwoviewError.

byte_mutations = st.lists(
    st.tuples(
        st.integers(0, 999),
        st.integers(0, 3),
        st.binary(max_size=3) | st.sampled_from([b",", b'"', b"\n", b":", b"-", b"1e999"]),
    ),
    max_size=4,
)
json_keys = st.sampled_from(["label", "segment", "score", "subset", "duration", "annotations"])
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner, max_size=4),
    max_leaves=8,
)


def mutate_bytes(content, mutations):
    for position, removed_count, inserted_bytes in mutations:
        position %= len(content) or 1
        content = content[:position] + inserted_bytes + content[position + removed_count :]
    return content


def assert_valid_segments(table):
    times = table[["start", "end"]].to_numpy(float)
    assert np.isfinite(times).all()
    assert (times[:, 0] <= times[:, 1]).all()


@given(byte_mutations)
def test_fuzzed_text_files_parse_or_raise_twoview_error(tmp_path, mutations):
    for name, valid_text, files in (
        ("labels.csv", CANONICAL_CSV, VIDEO_FILES),
        ("labels.xlsx", CANONICAL_CSV, VIDEO_FILES),
        ("BaseballPitch_test.txt", "video_a  1.5 4.0\nvideo_b 2 3\n", []),
        ("trainlist01.txt", "Run/v_Run_g08_c01.avi 1\r\n", ["testlist01.txt"]),
        ("run_test_split1.txt", "a.avi 1 \nb.avi 2 \n", []),
    ):
        (tmp_path / "testlist01.txt").touch()
        (tmp_path / name).write_bytes(mutate_bytes(valid_text.encode(), mutations))
        with contextlib.suppress(TwoviewError):
            assert_valid_segments(discover_annotations(tmp_path, [name, *files]).segments)


@given(json_keys, json_values)
def test_fuzzed_json_parses_or_raises_twoview_error(tmp_path, key, value):
    annotation = {"label": "a", "segment": [1, 2], "score": 0.5, key: value}
    for entry in (value, [annotation], {"annotations": [annotation], key: value}):
        path = tmp_path / "a.json"
        path.write_text(json.dumps({"database": {"v": entry}, "results": {"v": entry}}))
        with contextlib.suppress(TwoviewError):
            ground_truth = read_annotations(path)
            assert_valid_segments(ground_truth.segments)
            assert (
                ground_truth.videos[0].seconds is None
                or 0 < ground_truth.videos[0].seconds < np.inf
            )
        with contextlib.suppress(TwoviewError):
            assert_valid_segments(read_detections(path))


@given(byte_mutations, st.booleans())
def test_fuzzed_arrays_parse_or_raise_twoview_error(tmp_path, mutations, ragged):
    path = tmp_path / "a.npy"
    np.save(
        path,
        np.array([np.ones(2), np.ones(3)], object) if ragged else np.ones((2, 3)),
    )
    path.write_bytes(mutate_bytes(path.read_bytes(), mutations))
    with contextlib.suppress(TwoviewError):
        assert isinstance(read_array(path), list | np.ndarray)
