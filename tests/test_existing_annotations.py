"""`predict --data` and its annotation settings select the annotations of the review pages."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import FORMAT_1_DIRECTORY
from typer.testing import CliRunner

from twoview.cli import app
from twoview.core.errors import TwoviewError
from twoview.video.writing import write_video

RECOGNITION_RUN = FORMAT_1_DIRECTORY / "recognition"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")
NO_ANNOTATIONS = "No existing annotations were loaded"


@pytest.fixture(autouse=True)
def write_class_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(["grooming/a.mp4", "rearing/b.mp4"]):
        write_video(Path("data", name), [np.full((48, 64, 3), 99 * index, np.uint8)] * 50)


def run_predict(*arguments):
    arguments = ["predict", *map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def create_page(*arguments):
    """Return the review page of `a.mp4`, and the command's stderr."""
    shutil.rmtree("out", ignore_errors=True)
    result = run_predict("--out", "out", *arguments)
    return Path("out/a.html").read_text(encoding="utf-8"), result.stderr


@pytest.mark.parametrize("data_directory", ["data", "data/rearing/..", "link"])
def test_data_option_shows_the_label_of_a_class_directory(data_directory):
    Path("link").symlink_to("data")
    assert "grooming" not in create_page(RECOGNITION_RUN, "data/grooming/a.mp4")[0]
    page, _ = create_page(RECOGNITION_RUN, "data/grooming/a.mp4", "--data", data_directory)
    assert "grooming" in page


@pytest.mark.parametrize("options", [[], ["--data", "data"]], ids=str)
def test_suggested_columns_setting_shows_the_annotations_of_a_table(options):
    arguments = [FORMAT_2_DIRECTORY / "localization", "data", *options]
    arguments += ["--extractor", FORMAT_2_DIRECTORY / "dinov2"]
    Path("data/labels.csv").write_text("video,label,In,Out\na,nod,0.5,1.25\nmissing,nod,1,2")
    page, stderr = create_page(*arguments)
    assert NO_ANNOTATIONS in page
    assert "columns=start:In,end:Out" in stderr
    page, _ = create_page(*arguments, "columns=start:In,end:Out")
    assert '{"end": 1.25, "label": "nod", "start": 0.5}' in page


def test_video_outside_the_data_directory_is_reported():
    shutil.copytree("data/grooming", "day=1")
    page, stderr = create_page(RECOGNITION_RUN, "day=1", "--data", "data")
    assert "grooming" not in page
    assert "outside data" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "data"], "need --out"),
        (["labels=folders"], "need --out"),
        (["--out", "out", "--data", "absent"], "absent: is not a directory"),
        (["--out", "out", "colums=start:In"], "colums.*columns"),
        (["day=2.mp4"], "day=2.mp4: no such file"),
    ],
)
def test_predict_rejects_invalid_annotation_arguments(arguments, message):
    with pytest.raises(TwoviewError, match=message):
        run_predict(RECOGNITION_RUN, "data", *arguments)
