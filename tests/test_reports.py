"""Report tables and plots, and parameter sweeps."""

import shutil

import pandas as pd
from conftest import FORMAT_1_DIRECTORY, INJECTION_STRING, run_cli

from twoview.core.storage import read_json, write_json
from twoview.reports import recognition_tables as tables
from twoview.reports.recognition import plot_confusion_matrix, plot_motion_groups
from twoview.reports.recognition_frames import plot_resampling
from twoview.training.run import Run
from twoview.workflows.sweeps import create_sweep, select_shard


def copy_run_with_overrides(directory, top1=50, data_record=None, classes=None, **settings):
    shutil.copytree(FORMAT_1_DIRECTORY / "recognition", directory)
    record = read_json(directory / "run.json")
    record["settings"] |= settings
    record["data"] |= data_record or {}
    write_json(directory / "run.json", record | {"classes": classes or record["classes"]})
    write_json(directory / "metrics.json", read_json(directory / "metrics.json") | {"top1": top1})
    return Run(directory)


def test_accuracy_table_averages_only_runs_that_differ_in_seed(tmp_path):
    runs = [
        copy_run_with_overrides(tmp_path / "a", 60),
        copy_run_with_overrides(tmp_path / "copy of a", 60),
        copy_run_with_overrides(tmp_path / "b", 70, seed=1, device="cuda"),
        copy_run_with_overrides(tmp_path / "c", 10, seed=2, alpha=0.25),
        copy_run_with_overrides(tmp_path / "d", 20, seed=2, data_record={"fingerprint": "other"}),
    ]
    table = tables.tabulate_accuracy(tables.group_method_studies(runs))
    measured_rows = table[table["Weights"] == "last"]
    assert sorted(measured_rows["gAG"]) == ["10.0", "20.0", "65.0 ± 7.1"]
    assert measured_rows["Model"].is_unique
    assert set(measured_rows["Baseline"]) == {"not run"}
    assert measured_rows["Source"].str.contains("generated data").all()


def test_confusion_matrix_renders_class_names_literally(tmp_path):
    plot = plot_confusion_matrix(
        copy_run_with_overrides(tmp_path / "run", classes=[INJECTION_STRING, "동작", "$"])
    )
    plot.render(tmp_path / "a.pdf", "pdf", 100)
    assert plot.figure.axes[0].get_yticklabels()[0].get_text() == INJECTION_STRING


def test_resampling_plot_renders_without_stored_frames(tmp_path):
    run = copy_run_with_overrides(tmp_path / "run")
    (run.folder / "frames.zip").unlink()
    assert plot_resampling(run).figure.axes[1].images[0].get_array().std() == 0


def test_sweep_shards_cover_each_experiment_once(tmp_path):
    experiments = create_sweep("paper-recognition", tmp_path, tmp_path, {"beta": "0.05,0.1"})
    output_directories = [
        experiment.out for i in range(1, 6) for experiment in select_shard(experiments, f"{i}/5")
    ]
    assert len(output_directories) == len(set(output_directories)) == len(experiments) == 108
    assert {experiment.data.name for experiment in experiments} == {"ucf101", "hmdb51", "haa500"}


def test_reproduce_skips_finished_runs_and_writes_the_report(feature_directory, tmp_path):
    command = [
        "reproduce",
        "small-localization",
        "--data",
        feature_directory,
        "--out",
        tmp_path,
        "steps=2",
        "seed=0",
        "hmha=true",
    ]
    run_cli(*command, "--part", "1/2")
    assert [line.rpartition(": ")[2] for line in run_cli(*command, "--dry-run").splitlines()] == [
        "finished",
        "to start",
    ]
    [metrics_path] = tmp_path.rglob("metrics.json")
    modified_time = metrics_path.stat().st_mtime_ns
    run_cli(*command)
    table = pd.read_csv(tmp_path / "report/localization/table2_ablation.csv").tail(4)
    assert (table["0.1:0.7"] == "not run").tolist() == [True, False, True, False]
    assert metrics_path.stat().st_mtime_ns == modified_time
    assert len(read_json(tmp_path / "report/localization/sources.json")["table2_ablation"]) == 2


def test_table_6_labels_checkpoints_and_figure_5_plots_highest_top1_method(tmp_path):
    scores = {"baseline": 50, "nag": 70, "gag": 60}
    studies = tables.group_method_studies(
        [
            copy_run_with_overrides(tmp_path / method, top1, method=method)
            for method, top1 in scores.items()
        ]
    )
    table = tables.tabulate_agreement_gain(studies)
    assert table["Weights"].tolist() == [*["best on test"] * 6, "last", "best on test"]
    assert table["ΔTop-1"].tolist()[-2:] == ["-10.00", "0.00"]
    assert set(plot_motion_groups(studies).data["method"]) == {"Baseline", "nAG"}
