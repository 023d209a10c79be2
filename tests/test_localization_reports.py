"""The GUEF paper's tables, from complete runs and from archived ones."""

import gzip
import json
import shutil

import nbformat
import pandas as pd
import pytest
from conftest import REPOSITORY_ROOT, run_cli

from twoview.core.errors import TwoviewError
from twoview.core.storage import read_json
from twoview.data.detections import read_detections
from twoview.data.formats.activitynet import read_annotations
from twoview.evaluation.detection import score_detections
from twoview.experiment import train
from twoview.predict import load_run
from twoview.reports import localization_tables as tables
from twoview.reports.archive import archive_runs
from twoview.training.run import Run, find_runs

SHORT_TRAINING = {"steps": 30, "lr": 2e-3, "snippets": 16, "evaluations": 2}


@pytest.fixture(scope="module")
def run_directory(feature_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablation")
    for seed in (0, 1):
        for name, enabled in (("neither", False), ("full", True)):
            settings = SHORT_TRAINING | {"hmha": enabled, "guef": enabled, "tiou": "0.3:0.1:0.7"}
            train(
                "guef-small", feature_directory, directory / f"{name}-{seed}", seed=seed, **settings
            )
    return directory


def create_table2(*directories):
    return tables.tabulate_ablation(tables.group_variant_studies(find_runs(directories))).set_index(
        "Method"
    )


def test_table2_reports_the_paired_gain_with_an_interval(run_directory):
    scores = {run.folder.name: run.metrics["map_avg"] for run in find_runs([run_directory])}
    gain = (scores["full-0"] - scores["neither-0"] + scores["full-1"] - scores["neither-1"]) / 2
    table = create_table2(run_directory)
    row = table.loc["guef-small: GUEF + HMHA"]
    lower, upper = map(float, row["95% interval"].split(" to "))
    assert float(row["Gain"]) == pytest.approx(gain, abs=0.05)
    assert lower < gain < upper
    assert row["Videos (train / test)"] == "18 / 6"
    assert row["0.3:0.7"].startswith(f"{(scores['full-0'] + scores['full-1']) / 2:.1f} ±")
    assert (row["0.1"], row["0.1:0.7"]) == ("", "")
    assert table.loc["guef-small: HMHA", "0.3:0.7"] == "not run"
    assert table.loc["GUEF + HMHA", "Videos (train / test)"] == "200 / 212"


def test_table2_omits_confidence_interval_for_one_paired_seed(run_directory):
    table = create_table2(*run_directory.glob("full-*"), run_directory / "neither-0")
    assert table.loc["guef-small: GUEF + HMHA", "95% interval"] == "needs two seeds"


def test_archive_preserves_table_and_score_and_stores_three_annotated_videos(
    run_directory, feature_directory, tmp_path
):
    run_cli("archive", run_directory, "--out", tmp_path)
    pd.testing.assert_frame_equal(create_table2(tmp_path), create_table2(run_directory))
    archive = Run(tmp_path / "full-0")
    detections = read_detections(archive.folder / "detections.json.gz")
    thresholds = tuple(map(float, archive.metrics["map"]))
    ground_truth = read_annotations(feature_directory / "gt.json")
    score = score_detections(ground_truth, detections, "snippets", thresholds=thresholds)
    assert score.map_avg == pytest.approx(archive.metrics["map_avg"], abs=0.01)
    annotated_videos = {
        name for path in tmp_path.rglob("truth.json") for name in read_json(path)["database"]
    }
    assert len(annotated_videos) == 3
    with pytest.raises(TwoviewError, match="archived run"):
        load_run(archive.folder)


def test_archive_never_overwrites_another_run(run_directory, tmp_path):
    shutil.copytree(run_directory / "full-0", tmp_path / "complete")
    for _ in range(2):
        archive_runs(run_directory / "full-0", tmp_path / "archived")
    for source, target in (("full-0", "complete"), ("full-1", "archived")):
        with pytest.raises(TwoviewError, match="contains another run"):
            archive_runs(run_directory / source, tmp_path / target)


def test_training_notebook_renders_results_before_parameter_list(feature_directory, tmp_path):
    run_cli("train", "guef-small", "--data", feature_directory, "--out", tmp_path, "steps=4")
    cells = nbformat.read(tmp_path / "train.ipynb", 4).cells
    outputs = [output.data for cell in cells for output in cell.get("outputs", [])]
    expected_title = f"{Run(tmp_path).metrics['map_avg']:.1f} average mAP"
    assert expected_title in outputs[0]["text/html"]
    assert sum("image/png" in output for output in outputs) == 2
    assert "steps = 4" in cells[1].source
    assert len(cells[1].source.splitlines()) < 8
    assert cells[-1].metadata.tags == ["parameters"]


COMMITTED_RUNS = REPOSITORY_ROOT / "figures/runs"


def test_committed_tables_match_those_rebuilt_from_the_archived_runs(tmp_path):
    run_cli("report", COMMITTED_RUNS, "--out", tmp_path)
    committed_directory = REPOSITORY_ROOT / "figures/localization"
    rebuilt_directory = tmp_path / "localization"
    file_names = sorted(path.name for path in rebuilt_directory.iterdir())
    assert file_names == sorted(path.name for path in committed_directory.iterdir())
    for name in file_names:
        if not name.endswith((".png", ".pdf")):
            rebuilt_text = (rebuilt_directory / name).read_text(encoding="utf-8")
            assert rebuilt_text == (committed_directory / name).read_text(encoding="utf-8"), name


def test_committed_detections_reproduce_their_recorded_scores(shared_directory):
    annotations = read_annotations(
        shared_directory / "thumos14/annotations/Thumos14reduced-Annotations"
    )
    for run in find_runs([COMMITTED_RUNS]):
        path = run.folder / "detections.json.gz"
        video_names = json.loads(gzip.decompress(path.read_bytes()))["results"]
        videos = [video for video in annotations.videos if video.name in video_names]
        score = score_detections(
            annotations.select_videos(videos), read_detections(path), "snippets"
        )
        assert score.videos == run.metrics["videos"]
        assert score.map_avg == pytest.approx(run.metrics["map_avg"], abs=0.02), run.folder


@pytest.mark.parametrize(
    "pattern",
    [
        "guef-thumos14/allow_missing=True,seed=*",
        "guef-thumos14/allow_missing=True,hmha=False,seed=*",
        "guef-small/allow_missing=True,seed=*",
    ],
)
def test_readme_reports_the_mean_scores_of_the_committed_runs(pattern):
    metrics = pd.DataFrame([Run(path).metrics for path in COMMITTED_RUNS.glob(pattern)])
    last_score, best_score = metrics[["map_avg", "map_avg_best_on_test"]].mean()
    expected_cells = f"| **{last_score:.1f}** | {best_score:.1f} |"
    assert expected_cells in (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
