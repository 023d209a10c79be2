"""Summaries, event clips, annotation suggestions and standalone export."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import FORMAT_1_DIRECTORY, INJECTION_STRING, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from twoview.core.errors import TwoviewError
from twoview.core.intervals import compute_overlap_duration
from twoview.data.annotation_set import group_times_by_video
from twoview.data.formats.activitynet import read_annotations
from twoview.data.synthetic import write_untrimmed_videos
from twoview.experiment import train
from twoview.export.bundle import export_run
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.outputs.summary import create_summary_table
from twoview.predict import load_run
from twoview.video.io import count_frames, read_frames
from twoview.video.writing import write_video
from twoview.workflows.active_learning import suggest_annotations

FORMAT_1_RECIPES_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-1-recipes")
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")


@settings(max_examples=40)
@given(st.lists(st.floats(0, 50), max_size=10, unique=True), st.floats(0.5, 80))
def test_binned_summary_sums_to_the_unbinned_totals(times, bin_seconds):
    edges = sorted(times)
    segments = [
        Segment("a", start, end, 1, 0) for start, end in zip(edges[::2], edges[1::2], strict=False)
    ]
    timelines = [Timeline(FORMAT_1_DIRECTORY / "x.mp4", 50, segments)]
    unbinned, binned = (
        create_summary_table(timelines, ["a", "b"], bin_size) for bin_size in (None, bin_seconds)
    )
    columns = ["count", "total_seconds", "observed_seconds"]
    assert unbinned["count"].tolist() == [len(segments), 0]
    assert np.allclose(binned.groupby("label")[columns].sum(), unbinned[columns], atol=0.06)


def test_event_clips_contain_their_event_and_are_written_inside_output_directory(tmp_path):
    path = tmp_path / "a.ts"
    write_video(
        path,
        (np.full((48, 64, 3), i // 4, np.uint8) for i in range(900)),
        crf=1,
    )
    labels = ["../up", ".._up", INJECTION_STRING]
    segments = [Segment(label, 30 + i, 32 + i, 1, 0) for i, label in enumerate(labels)]
    files = Prediction([Timeline(path, 36, segments)]).save(tmp_path / "out", clips=True)
    clips = [file for file in files if file.suffix == ".mp4"]
    assert {clip.parent.parent for clip in clips} == {tmp_path / "out/clips"}
    assert len({clip.parent for clip in clips}) == 3
    assert list(map(count_frames, clips)) == [50] * 3
    assert read_frames(clips[1], [0]).mean() == pytest.approx(31 * 25 / 4, abs=2.5)
    assert pd.read_csv(tmp_path / "out/summary.csv")["label"].tolist() == labels


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    return write_untrimmed_videos(tmp_path_factory.mktemp("scenes"), count=6)


@pytest.fixture(scope="module")
def localization_run(scene_directory, tmp_path_factory):
    return train(
        "localization",
        scene_directory,
        tmp_path_factory.mktemp("run"),
        extractor="flow",
        steps=60,
        folds=2,
    )


def test_annotation_summary_counts_only_annotated_ranges(scene_directory, tmp_path):
    data_directory = shutil.copytree(scene_directory / "videos", tmp_path / "data")
    rows = ["scene_00,sway,2,5", "scene_00,sway,8,9", "scene_00,[watched],0,10", "scene_01,hop,4,"]
    (data_directory / "labels.csv").write_text("\n".join(["video,label,start,end", *rows]))
    for _ in range(2):  # the first output must not be parsed as annotations
        run_cli("summary", data_directory, "--out", data_directory / "out", "--clips")
    table = (
        pd.read_csv(data_directory / "out/summary.csv").drop(columns=["video", "label"]).fillna(-1)
    )
    assert table.to_numpy()[:3, :4].tolist() == [[0, 0, -1, -1], [2, 4, 2, 2], [1, -1, -1, 4]]
    assert table["observed_seconds"][0] == 10
    assert len(list(data_directory.glob("out/clips/*/*.mp4"))) == 3
    assert "need --out" in run_cli(
        "predict", FORMAT_1_DIRECTORY, data_directory, "--clips", expect_failure=True
    )


def test_suggestions_find_events_without_labels_and_skip_annotated_ranges(
    scene_directory, localization_run, tmp_path
):
    data_directory = shutil.copytree(scene_directory / "videos", tmp_path / "data")
    ground_truth = read_annotations(scene_directory / "gt.json")
    initial_suggestions = suggest_annotations(
        data_directory, minutes=0.3, stretch=3, extractor="flow"
    )
    assert len(initial_suggestions.intervals) == 6
    events = group_times_by_video(ground_truth.segments)
    overlap_durations = [
        compute_overlap_duration(events[path.stem], np.array([times[:2]]))
        for path, *times in initial_suggestions.intervals
    ]
    assert sum(overlap_durations) > 0.6 * 18  # events cover about 40% of the duration

    initial_suggestions.table.assign(label="[watched]").to_csv(
        data_directory / "labels.csv", index=False, columns=["video", "label", "start", "end"]
    )
    (data_directory / "corrupt.mp4").write_text("corrupt")
    output = run_cli(
        "suggest",
        localization_run.folder,
        "--data",
        data_directory,
        "--minutes",
        1,
        "--stretch",
        3,
        "--out",
        data_directory / "next",
        "--format",
        "elan",
    )
    all_suggestions = pd.concat(
        [initial_suggestions.table, pd.read_csv(data_directory / "next/suggestions.csv")]
    ).sort_values("start")
    assert "1.0 minutes" in output
    assert len(all_suggestions) >= 6 + 19
    assert all(
        (intervals["start"].to_numpy()[1:] >= intervals["end"].to_numpy()[:-1] - 0.02).all()
        for _, intervals in all_suggestions.groupby("video")
    )
    assert (data_directory / "next/index.html").exists()
    assert list(data_directory.glob("next/*.eaf"))
    with pytest.raises(TwoviewError, match="nothing to suggest"):
        suggest_annotations(scene_directory, localization_run.folder)


def test_suggestions_from_a_recognition_run_list_unlabeled_clips(clip_directory, tmp_path):
    data_directory = shutil.copytree(clip_directory, tmp_path / "data")
    run = train("recognition", data_directory, tmp_path / "run", weights="random", size=32)
    write_video(data_directory / "unlabelled/black.mp4", np.zeros((25, 64, 64, 3), np.uint8))
    for path in clip_directory.glob("*/*_00.mp4"):
        shutil.copy(path, data_directory / "unlabelled" / f"new {path.name}")
    suggested_paths = [
        path for path, *_ in suggest_annotations(data_directory, run.folder).intervals
    ]
    assert suggested_paths[0].name == "black.mp4"
    assert set(suggested_paths) == set((data_directory / "unlabelled").iterdir())


def assert_export_matches_run(
    run_directory, input_path, export_directory, monkeypatch, **model_overrides
):
    export_run(run_directory, export_directory, **model_overrides)
    blocked_modules = ["twoview", "torch", "transformers", "pydantic"]
    program = f"import sys, runpy; sys.modules.update(dict.fromkeys({blocked_modules}))"
    program += f"; runpy.run_path({str(export_directory / 'run.py')!r}, run_name='__main__')"
    result = subprocess.run(
        [sys.executable, "-c", program, input_path, "missing.mp4"], capture_output=True, text=True
    )
    assert result.stdout, result.stderr
    exported_result, failure = json.loads(result.stdout)
    assert result.returncode == 1
    assert "missing.mp4" in failure["error"]

    monkeypatch.setattr("twoview.core.devices._select_fastest_dtype", lambda device: torch.float32)
    [package_result] = json.loads(
        load_run(run_directory, "cpu", **model_overrides).predict(input_path).to_json()
    )
    expected, actual = (
        pd.DataFrame(prediction.get("segments", [prediction]))
        for prediction in (package_result, exported_result)
    )
    assert len(actual)
    pd.testing.assert_frame_equal(actual, expected[actual.columns], atol=0.005)


@pytest.mark.parametrize(
    ("run_directory", "input_path", "model_overrides"),
    [
        (FORMAT_1_DIRECTORY / "recognition", FORMAT_1_DIRECTORY / "clip.mp4", {}),
        (FORMAT_2_DIRECTORY / "recognition", FORMAT_1_RECIPES_DIRECTORY / "clip.mp4", {}),
        (FORMAT_2_DIRECTORY / "videomae", FORMAT_1_RECIPES_DIRECTORY / "clip.mp4", {}),
        (
            FORMAT_2_DIRECTORY / "localization",
            FORMAT_1_RECIPES_DIRECTORY / "scene.mp4",
            {"extractor": str(FORMAT_2_DIRECTORY / "dinov2")},
        ),
    ],
)
def test_export_of_stored_run_reproduces_predictions_without_twoview(
    run_directory, input_path, model_overrides, tmp_path, monkeypatch
):
    assert_export_matches_run(
        run_directory, input_path, tmp_path / "out", monkeypatch, **model_overrides
    )


def test_export_of_new_run_reproduces_predictions_without_twoview(
    localization_run, scene_directory, clip_directory, tmp_path, monkeypatch
):
    encoder = str(FORMAT_2_DIRECTORY / "dinov2")
    video = scene_directory / "videos/scene_00.mp4"
    assert_export_matches_run(localization_run.folder, video, tmp_path / "flow", monkeypatch)
    encoder_run = train(
        "localization",
        scene_directory,
        tmp_path / "a",
        extractor=encoder,
        steps=100,
        calibration_folds=0,
        precision="fp32",
    )
    assert_export_matches_run(encoder_run.folder, video, tmp_path / "encoder", monkeypatch)
    probe_run = train(
        "recognition", clip_directory, tmp_path / "b", weights=encoder, size=56, precision="fp32"
    )
    assert_export_matches_run(
        probe_run.folder, clip_directory / "sway/sway_00.mp4", tmp_path / "probe", monkeypatch
    )


def test_export_writes_the_guef_network_and_rejects_a_nonempty_directory(tmp_path):
    run_cli("export", FORMAT_1_DIRECTORY / "localization", "--out", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "model.json", "README.md"}
    assert "not an empty directory" in run_cli(
        "export", FORMAT_1_DIRECTORY / "localization", "--out", tmp_path, expect_failure=True
    )
