"""The `localization` preset, on synthetic features with known ground truth."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import run_cli
from safetensors.torch import load_file

from twoview.core.errors import TwoviewError
from twoview.core.intervals import compute_iou
from twoview.data.detections import read_detections
from twoview.experiment import train
from twoview.predict import load_run
from twoview.video.writing import write_video

SNIPPET_SECONDS = 0.64
FEATURE_DIM = 16
SHORT_TRAINING = {
    "steps": 120,
    "members": 1,
    "calibration_folds": 2,
    "evaluations": 1,
    "precision": "fp32",
}
CLASS_PATTERNS = dict(
    zip("abc", 1.5 * np.random.default_rng(0).normal(size=(3, FEATURE_DIM)), strict=True)
)


def write_feature_dataset(directory, video_events, snippet_count=100, seed=0):
    """Write one feature file per item of `video_events`, and return the annotation table.

    Each item is a list of (label, start, end), in snippets.
    """
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = []
    for index, events in enumerate(video_events):
        values = rng.normal(0, 0.5, (snippet_count, FEATURE_DIM))
        name = f"v{index:02}"
        for label, start, end in events:
            values[start:end] += CLASS_PATTERNS[label]
        np.save(directory / name, values.astype(np.float16))
        subset = "test" if index >= 0.75 * len(video_events) else "train"
        annotations = [
            (label, SNIPPET_SECONDS * start, SNIPPET_SECONDS * end) for label, start, end in events
        ]
        rows += [(name, *annotation, subset) for annotation in annotations or [(None, None, None)]]
    annotation_table = pd.DataFrame(rows, columns=["video", "label", "start", "end", "subset"])
    annotation_table.to_csv(directory / "labels.csv", index=False)
    return annotation_table


def sample_events(labels, seed):
    rng = np.random.default_rng(seed)
    starts = 5 + 30 * np.arange(len(labels)) + rng.integers(10, size=len(labels))
    return [(c, s, s + rng.integers(5, 12)) for c, s in zip(labels, starts, strict=True)]


def get_overall_metrics(run, table="events"):
    return run.metrics["verdict"][table]["(all)"]


def test_detector_trains_on_mixed_annotation_types_and_empty_videos(tmp_path):
    """Each class has a different annotation type, and all three are detected."""
    video_events = [sample_events(["abc", "ab", "", "ca", "b"][i % 5], i) for i in range(20)]
    annotation_table = write_feature_dataset(tmp_path / "data", video_events)
    is_training = annotation_table["subset"] == "train"
    is_point, is_video_level = (
        is_training & (annotation_table["label"] == label) for label in "bc"
    )
    annotation_table.loc[is_point, "start"] += 1.5
    annotation_table.loc[is_point | is_video_level, "end"] = annotation_table.loc[
        is_video_level, "start"
    ] = None
    annotation_table.to_csv(tmp_path / "data/labels.csv", index=False)
    run = train("localization", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING)
    assert all(row["f1"] > 80 for row in run.metrics["verdict"]["events"].values())
    assert run.metrics["verdict"]["empty_videos"]["false_alarms"] == 0


def test_detector_handles_overlapping_events_of_any_length_in_every_video(tmp_path):
    """Class `a` lasts 4 minutes, and the short class `b` occurs both inside and outside it."""
    video_events = [
        [("a", start, start + 380), *(("b", s, s + 4) for s in range(20 + i, 990, 150))]
        for i, start in enumerate(range(50, 530, 60))
    ]
    write_feature_dataset(tmp_path / "data", video_events, snippet_count=1000)
    run = train(
        "localization", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING | {"steps": 200}
    )
    assert get_overall_metrics(run)["f1"] > 90
    assert run.metrics["map_avg"] > 80
    with pytest.raises(TwoviewError, match="(?s)every training video.*a\n  b\nAnnotate segments"):
        train("localization", tmp_path / "data", tmp_path / "weak", supervision="videos")
    assert not (tmp_path / "weak/run.json").exists()


def test_video_level_labels_of_a_rare_class_are_evaluated_by_presence(tmp_path):
    video_events = [[("a", 9 * i, 9 * i + 5)] if i % 2 else [] for i in range(24)]
    annotation_table = write_feature_dataset(tmp_path / "data", video_events, snippet_count=300)
    annotation_table[["video", "label", "subset"]].to_csv(tmp_path / "data/labels.csv", index=False)
    arguments = [f"{name}={value}" for name, value in SHORT_TRAINING.items()]
    output = run_cli(
        "train", "localization", "--data", tmp_path / "data", "--out", tmp_path / "run", *arguments
    )
    assert "Present or absent" in output
    assert "0 of 3 empty videos" in output
    assert "top-1" not in output.lower()
    [[segment]] = (
        result.segments
        for result in load_run(tmp_path / "run").predict(tmp_path / "data/v23.npy").results
    )
    assert (
        compute_iou(np.array([segment.start, segment.end]), SNIPPET_SECONDS * np.array([207, 212]))
        > 0.5
    )


def test_presence_accuracy_is_near_chance_for_uninformative_features(tmp_path):
    annotation_table = write_feature_dataset(tmp_path / "data", [[]] * 40)
    annotation_table.assign(label=["a", None] * 20).to_csv(
        tmp_path / "data/labels.csv", index=False
    )
    run = train("localization", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING)
    assert get_overall_metrics(run, "presence")["accuracy"] <= 70


def test_detector_does_not_treat_ignored_ranges_as_background(tmp_path):
    """One event in three is annotated, so treating the rest as background would suppress it."""
    annotation_table = write_feature_dataset(
        tmp_path / "data", [sample_events("aaa", i) for i in range(12)]
    )
    first_events = annotation_table.drop_duplicates("video")
    pd.concat(
        [first_events, first_events.assign(label="[Watched]", start=0, end=SNIPPET_SECONDS * 33)]
    ).to_csv(tmp_path / "data/labels.csv", index=False)
    run = train("localization", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING)
    detections = read_detections(run.folder / "shortlist.json")
    assert len(detections) == 9
    assert detections["score"].min() > 0.6
    assert (get_overall_metrics(run)["listed"], get_overall_metrics(run)["precision"]) == (3, 100)
    assert run.metrics["map_avg"] > 90


def test_dense_annotations_give_each_frame_one_class(tmp_path):
    rng = np.random.default_rng(0)
    video_events = []
    for _ in range(12):
        edges = [0, rng.integers(40, 120), rng.integers(160, 260), 300]
        video_events.append(list(zip(rng.permutation(list("abc")), edges, edges[1:], strict=False)))
    write_feature_dataset(tmp_path / "data", video_events, snippet_count=300)
    run = train("localization", tmp_path / "data", tmp_path / "run", **SHORT_TRAINING)
    assert min(run.metrics["segmentation"].values()) > 90
    assert "edit score" in str(load_run(run.folder).evaluate(tmp_path / "data"))

    np.save(tmp_path / "noise.npy", rng.normal(0, 0.5, (77, FEATURE_DIM)))
    table = load_run(run.folder).predict(tmp_path / "noise.npy").table
    assert [*table["start"], 77 * SNIPPET_SECONDS] == pytest.approx([0, *table["end"]])


def test_pseudo_labels_are_saved_and_confidence_is_not_called_a_probability(tmp_path):
    video_events = [sample_events(["a", "b", "", "aba"][i % 4], i) for i in range(20)]
    table = write_feature_dataset(tmp_path / "data", video_events)
    run = train(
        "localization", tmp_path / "data", tmp_path / "run", supervision="videos", **SHORT_TRAINING
    )
    pseudo_segments, segments = (
        rows.sort_values(["video", "start"])[["start", "end"]].to_numpy()
        for rows in (
            read_detections(run.folder / "pseudo_labels.json"),
            table.dropna().query("subset == 'train'"),
        )
    )
    assert compute_iou(pseudo_segments, segments).min() > 0.5
    assert run.metrics["calibration"]["fitted_on"] in ("labels", "pseudo labels")
    assert "not a probability" in str(load_run(run.folder).evaluate(tmp_path / "data"))


@pytest.fixture(scope="module")
def cross_validated_run(tmp_path_factory):
    """A run with `folds=3`, and its data directory."""
    data_directory = tmp_path_factory.mktemp("data")
    annotation_table = write_feature_dataset(
        data_directory, [sample_events(["ab", "ba", ""][i % 3], i) for i in range(12)]
    )
    groups = "mouse " + (annotation_table["video"].str[1:].astype(int) // 2).astype(str)
    annotation_table.drop(columns="subset").assign(group=groups).to_csv(
        data_directory / "labels.csv", index=False
    )
    settings = {k: v for k, v in SHORT_TRAINING.items() if k != "calibration_folds"}
    return train(
        "localization", data_directory, tmp_path_factory.mktemp("run"), folds=3, **settings
    ), data_directory


def test_cross_validation_scores_each_video_once_without_group_leakage(cross_validated_run):
    run, data_directory = cross_validated_run
    split = run.table("split")
    assert (split.groupby("group")["fold"].nunique() == 1).all()
    assert set(split["fold"]) == {1, 2, 3}
    assert run.metrics["videos"] == 12
    assert run.metrics["map_avg"] > 80
    file_arguments = [
        "--ground-truth",
        data_directory / "labels.csv",
        "--predictions",
        run.folder / "detections.json",
    ]
    assert json.loads(run_cli("score", *file_arguments, "--json"))["map_avg"] == pytest.approx(
        run.metrics["map_avg"]
    )

    weights = load_file(run.weights)
    training_videos = split.query("fold != 1")["video"]
    rows = np.concatenate(
        [np.load(data_directory / name).astype(float) for name in training_videos]
    )
    mean = (np.sign(rows) * np.sqrt(np.abs(rows))).mean(0)
    assert torch.allclose(weights["folds.0.centre"], torch.from_numpy(mean).float(), atol=1e-5)


def test_predict_threshold_filters_the_detections(cross_validated_run):
    run, data_directory = cross_validated_run
    segment_lists = [
        json.loads(
            run_cli("predict", run.folder, data_directory / "v00.npy", "--json", *arguments)
        )[0]["segments"]
        for arguments in ([], ["--threshold", 1])
    ]
    assert [segment["label"] for segment in segment_lists[0]] == ["a", "b"]
    assert segment_lists[1] == []
    with pytest.raises(TwoviewError, match="from 0 to 1"):
        load_run(run.folder).predict(data_directory / "v00.npy", threshold=50)


def test_predict_flags_features_unlike_the_training_videos(cross_validated_run, tmp_path):
    write_feature_dataset(tmp_path, [sample_events("ab", 70)], seed=3)
    np.save(tmp_path / "other_scene.npy", np.load(tmp_path / "v00.npy") + 6)
    paths = [tmp_path / "v00.npy", tmp_path / "other_scene.npy"]
    prediction = load_run(cross_validated_run[0].folder).predict(paths)
    assert [result["is_familiar"] for result in json.loads(prediction.to_json())] == [True, False]
    assert str(prediction).count("is unlike the training videos") == 1
    prediction.save(tmp_path / "out")
    pages = [(tmp_path / f"out/{path.stem}.html").read_text(encoding="utf-8") for path in paths]
    assert ["Out of distribution" in page for page in pages] == [False, True]


def test_evaluate_scores_new_data_and_writes_a_report(cross_validated_run, tmp_path):
    run, data_directory = cross_validated_run
    annotation_table = write_feature_dataset(
        tmp_path / "new", [sample_events("abc", 50), [], sample_events("a", 51)], seed=1
    )
    renamed_labels = annotation_table["label"].replace({"a": "A", "c": "<img src=x>"})
    annotation_table.assign(label=renamed_labels, subset=None).to_csv(
        tmp_path / "new/labels.csv", index=False
    )
    command = ["evaluate", run.folder, "--data", tmp_path / "new", "--out", tmp_path / "out"]
    events = json.loads(run_cli(*command, "--json"))["verdict"]["events"]
    assert [events[name]["recall"] for name in ("a", "b", "<img src=x>")] == [100, 100, 0]
    assert "&lt;img src=x&gt;" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "not an empty directory" in run_cli(*command, expect_failure=True)
    with pytest.raises(TwoviewError, match="Unknown setting of evaluate 'steps'"):
        load_run(run.folder).evaluate(data_directory, steps=3)


def test_evaluate_warns_about_training_videos_and_accepts_only_empty_videos(
    cross_validated_run, tmp_path, capsys
):
    run, data_directory = cross_validated_run
    load_run(run.folder).evaluate(data_directory)
    assert "trained on 12 videos" in capsys.readouterr().err
    write_feature_dataset(tmp_path, [[], []], seed=2).drop(columns="subset").to_csv(
        tmp_path / "labels.csv", index=False
    )
    evaluation = load_run(run.folder).evaluate(tmp_path)
    assert "0 of 2 empty videos" in str(evaluation)
    assert evaluation.save(tmp_path / "out").exists()


def test_run_report_contains_run_metrics_and_omits_paper_tables(cross_validated_run, tmp_path):
    run_cli("report", cross_validated_run[0].folder, "--out", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3
    assert "12 held-out videos in 3 folds" in page
    assert not any("not run" in path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.md"))


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("localization", {"pairs": 2}, "pairs: does not apply with model=detector"),
        ("guef-small", {"members": 2}, "members: does not apply with model=guef"),
        ("guef-small", {"supervision": "clicks"}, "Choose from: videos"),
        ("recognition", {"flip": True}, "flip: does not apply with backbone=video-probe"),
        ("gag-small", {"pooling": "class"}, "pooling: does not apply"),
        ("localization", {"folds": 4, "test_share": 0.5}, "test_share: does not apply with folds"),
        ("localization", {"folds": 4, "calibration_folds": 3}, "calibration_folds: does not apply"),
        ("localization", {"folds": 7}, "only 6 groups"),
    ],
)
def test_train_rejects_inapplicable_settings(
    cross_validated_run, tmp_path, preset, settings, message
):
    with pytest.raises(TwoviewError, match=message):
        train(preset, cross_validated_run[1], tmp_path, **settings)


def test_guef_supports_cross_validation(feature_directory, tmp_path):
    run = train("guef-small", feature_directory, tmp_path, folds=2, steps=4, evaluations=1)
    assert run.metrics["videos"] == 24
    assert set(run.table("log")["fold"]) == {1, 2}
    assert len(load_run(tmp_path).predict(feature_directory / "scene_00.npy").results) == 1


def test_snippet_duration_adapts_to_events_and_inactive_video_has_no_detections(tmp_path):
    """Each motion event lasts 0.32 s, half of the default snippet duration."""
    rng = np.random.default_rng(0)
    rows = []
    background = np.kron(rng.integers(0, 120, (6, 8, 3)), np.ones((8, 8, 1))).astype(np.uint8)

    def render_frame(x_offset):
        image = background.copy()
        image[16:32, x_offset : x_offset + 16] = 255
        return image

    for index in range(8):
        starts = 10 + 30 * np.arange(3) + rng.integers(12, size=3)
        is_moving = np.isin(np.arange(100), (starts[:, None] + np.arange(8)).ravel())
        write_video(tmp_path / f"data/{index}.mp4", map(render_frame, 2 * is_moving.cumsum()))
        rows += [(f"{index}.mp4", "dart", start / 25, (start + 8) / 25) for start in starts]
    pd.DataFrame(rows, columns=["video", "label", "start", "end"]).to_csv(
        tmp_path / "data/labels.csv", index=False
    )
    run = train(
        "localization", tmp_path / "data", tmp_path / "run", extractor="flow", **SHORT_TRAINING
    )
    assert run.record["data"]["features"]["snippet_seconds"] == 0.08
    assert get_overall_metrics(run)["f1"] > 90

    write_video(tmp_path / "inactive/black.mp4", [0 * background] * 50)
    write_video(tmp_path / "inactive/still.mp4", [render_frame(9)] * 50)
    write_video(tmp_path / "inactive/noise.mp4", rng.integers(0, 256, (50, 240, 320, 3), np.uint8))
    assert load_run(run.folder).predict(tmp_path / "inactive", threshold=0).table.empty
