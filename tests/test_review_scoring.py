"""Scores after a review: held-out ground truth, consistent reports, and run comparisons."""

import html
import re
import shutil

import pytest
from conftest import run_cli
from review_helpers import list_video_events, load_annotations, write_review

from twoview.core.errors import TwoviewError
from twoview.data.discovery import read_ground_truth
from twoview.evaluation.comparison import compare_runs, format_comparison
from twoview.evaluation.detection_results import DetectionResults
from twoview.experiment import train
from twoview.localization.dataset import load_dataset
from twoview.predict import load_run
from twoview.presets import create_config
from twoview.recognition.dataset import load_dataset as load_clip_dataset
from twoview.reports.summary import create_run_report
from twoview.training.run import open_run

SETTINGS = {"calibration_folds": 0, "members": 1, "test_share": 0.4, "steps": 40}


def write_dataset(feature_directory, directory, annotated_count=24):
    """Copy the features, and annotate the first videos. Return all true segments by file."""
    shutil.copytree(feature_directory, directory, ignore=shutil.ignore_patterns("gt.json"))
    annotations = load_annotations(feature_directory)
    names = sorted(video.name for video in annotations.videos)
    table = annotations.segments[annotations.segments["video"].isin(names[:annotated_count])]
    if annotated_count:
        table.to_csv(directory / "labels.csv", index=False)
    return {f"{name}.npy": list_video_events(annotations, name) for name in names}


def write_reviews(directory, segments_by_file, action="accepted"):
    for file, segments in segments_by_file.items():
        decisions = [(action, segment, None) for segment in segments]
        end = max(end for _, _, end in segments)
        write_review(directory / f"corrections/{file}.csv", directory / file, decisions, [(0, end)])


def list_subset(run, subset):
    split = run.table("split")
    return set(split["video"][split["subset"] == subset])


@pytest.fixture(scope="module")
def baseline_run(feature_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    write_dataset(feature_directory, directory / "data")
    return train("localization", directory / "data", directory / "runs/first", **SETTINGS)


def test_accepted_predictions_change_no_held_out_score_unless_requested(
    baseline_run, feature_directory, tmp_path
):
    directory = tmp_path / "data"
    write_dataset(feature_directory, directory)
    detections = DetectionResults.from_run(baseline_run).detections.groupby("video").head(5)
    accepted_segments = {
        name: [tuple(row) for row in table[["label", "start", "end"]].round(3).to_numpy()]
        for name, table in detections.groupby("video")
    }
    predictor = load_run(baseline_run.folder)
    expected_map = predictor.evaluate(directory).metrics["map_avg"]
    expected_count = len(read_ground_truth(directory, []).segments)
    write_reviews(directory, accepted_segments)
    assert predictor.evaluate(directory).metrics["map_avg"] == pytest.approx(expected_map)
    assert predictor.evaluate(directory, score_accepted=True).metrics["map_avg"] != expected_map
    assert len(read_ground_truth(directory, []).segments) == expected_count

    settings = SETTINGS | {"after": baseline_run.folder}
    run = train("localization", directory, tmp_path / "second", **settings)
    assert run.metrics["comparison"]["before"] == pytest.approx(baseline_run.metrics["map_avg"])
    run = train("localization", directory, tmp_path / "third", score_accepted=True, **settings)
    assert run.metrics["comparison"]["before"] != pytest.approx(baseline_run.metrics["map_avg"])
    assert "includes accepted predictions" in str(create_run_report(run))


@pytest.mark.parametrize("settings", [{"test_share": 0.4}, {"folds": 2}], ids=str)
def test_video_with_only_accepted_predictions_trains_but_is_not_scored(
    feature_directory, tmp_path, settings
):
    segments_by_file = write_dataset(feature_directory, tmp_path / "data", annotated_count=12)
    reviewed_segments = dict(list(segments_by_file.items())[12:])
    write_reviews(tmp_path / "data", reviewed_segments)
    run = train("localization", tmp_path / "data", tmp_path / "run", steps=2, members=1, **settings)
    assert reviewed_segments.keys() <= list_subset(run, "train")
    assert reviewed_segments.keys().isdisjoint(DetectionResults.from_run(run).curves)
    dataset, _ = load_dataset(tmp_path / "data", create_config("localization", **settings))
    videos = [video for video in dataset.ground_truth.videos if video.name in reviewed_segments]
    assert all(sample.labels.any() for sample in dataset.create_samples(videos, "auto"))


def test_dataset_of_only_accepted_predictions_holds_out_videos_only_on_request(
    feature_directory, tmp_path, capsys
):
    directory = tmp_path / "data"
    write_reviews(directory, write_dataset(feature_directory, directory, annotated_count=0))
    _, description = load_dataset(directory, create_config("localization"))
    assert description["scored_on"] == "training"
    assert "add score_accepted=true" in capsys.readouterr().err
    with pytest.raises(TwoviewError, match="add score_accepted=true"):
        load_dataset(directory, create_config("localization", folds=2))
    _, description = load_dataset(directory, create_config("localization", score_accepted=True))
    assert description["scored_with_accepted"] == description["videos"]["test"] > 0


@pytest.mark.parametrize(
    ("settings", "subset"), [({"test_share": 0.5}, "test"), ({"folds": 2}, "train")]
)
def test_clip_with_only_an_accepted_label_is_not_scored(clip_directory, tmp_path, settings, subset):
    directory = shutil.copytree(clip_directory, tmp_path / "data")
    (directory / "unlabelled").mkdir()
    for index, path in enumerate(sorted(directory.rglob("*.mp4"))[::3]):
        video = path.rename(directory / f"unlabelled/{index}.mp4")
        write_review(directory / f"{index}.csv", video, [("accepted", (path.parent.name,), None)])
    dataset = load_clip_dataset(directory, create_config("recognition", **settings))
    names = [sample.video.name for sample in dataset.subsets[subset]]
    assert names
    assert not any(name.startswith("unlabelled") for name in names)


def test_printed_report_and_html_report_agree_with_the_metrics(feature_directory, tmp_path):
    """The videos are annotated only in the review page, and their first events are left out."""
    directory = tmp_path / "data"
    segments_by_file = write_dataset(feature_directory, directory, annotated_count=0)
    incomplete_segments = {
        file: sorted(segments, key=lambda segment: segment[1])[len(segments) > 1 :]
        for file, segments in segments_by_file.items()
    }
    write_reviews(directory, incomplete_segments, "added")
    arguments = [f"{name}={value}" for name, value in (SETTINGS | {"steps": 100}).items()]
    run_directory = tmp_path / "run"
    output = run_cli(
        "train", "localization", "--data", directory, "--out", run_directory, *arguments
    )
    run_cli("report", run_directory, "--out", tmp_path / "report")
    [report_path] = (tmp_path / "report").rglob("report.html")
    report_text = html.unescape(re.sub(r"<[^>]+>", " ", report_path.read_text(encoding="utf-8")))

    run = open_run(run_directory)
    totals = run.metrics["verdict"]["events"]["(all)"]
    assert 0 < totals["precision"] < 100
    expected_row = [totals["marked"], totals["listed"]]
    expected_row += [
        totals[name] for name in ("precision", "recall", "f1", "false_alarms_per_hour")
    ]
    for text in (output, report_text):
        assert f"Average mAP {run.metrics['map_avg']:.1f} on" in text
        row = re.search(r"\(all\)(.*)", text)[1].split()[:6]
        assert list(map(float, row)) == pytest.approx(expected_row, abs=0.051)
    recomputed = DetectionResults.from_run(run).compute_metrics()
    assert recomputed["map_avg"] == pytest.approx(run.metrics["map_avg"])
    assert recomputed["verdict"]["events"]["(all)"] == pytest.approx(totals)
    assert re.search(rf"Precision +{totals['precision']:.1f} +[\d.]+ to [\d.]+", report_text)
    assert "Temporal intersection over union" in report_text


def test_comparison_is_significant_only_with_replicates(feature_directory, tmp_path):
    directory = tmp_path / "data"
    write_dataset(feature_directory, directory)

    def train_run(name, **settings):
        return train("localization", directory, tmp_path / name, **SETTINGS | settings)

    untrained_run = train_run("untrained", steps=1)
    trained_run = train_run("trained", steps=150, after=untrained_run.folder)
    assert "may be seed noise" in format_comparison(trained_run.metrics["comparison"])
    for seed in (1, 2, 3):
        replicate = train_run(f"seed{seed}", steps=1, seed=seed, after=untrained_run.folder)
        assert "differ only in seed" in str(create_run_report(replicate))
    comparison = compare_runs(untrained_run, trained_run)
    assert comparison["replicates"] == 3
    assert "over videos and seeds, a significant improvement" in format_comparison(comparison)


def test_comparison_matches_renamed_videos(baseline_run, feature_directory, tmp_path):
    directory = tmp_path / "data"
    files = sorted(write_dataset(feature_directory, directory))
    new_files = dict(zip(files, [*files[1:], "renamed.npy"], strict=True))
    for file in reversed(files):
        (directory / file).rename(directory / new_files[file])
    table = load_annotations(feature_directory).segments
    table = table.assign(video=[new_files[f"{name}.npy"] for name in table["video"]])
    table.to_csv(directory / "labels.csv", index=False)
    run = train("localization", directory, tmp_path / "run", after=baseline_run.folder, **SETTINGS)
    comparison = run.metrics["comparison"]
    assert comparison["videos"] == len(list_subset(baseline_run, "test"))
    assert comparison["before"] == pytest.approx(baseline_run.metrics["map_avg"])
