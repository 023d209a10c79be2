"""Commands skip the event clips that twoview wrote, and no other videos."""

import shutil

import pytest
from conftest import FORMAT_1_DIRECTORY

from twoview.features.extraction import extract
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import Segment, Timeline
from twoview.predict import load_run
from twoview.workflows.active_learning import suggest_annotations

SCENE_PATH = FORMAT_1_DIRECTORY.with_name("format-1-recipes") / "scene.mp4"


@pytest.fixture
def data_directory(tmp_path):
    """A user's video in `clips` beside their own summary, and twoview's clips in `results`."""
    directory = tmp_path / "data"
    (directory / "clips").mkdir(parents=True)
    shutil.copy(SCENE_PATH, directory / "clips")
    (directory / "summary.csv").write_text("cage,weight\n1,20\n")
    segments = [Segment("sway", 1, 6, 0.9, 0.1), Segment("bounce", 8, 13, 0.9, 0.1)]
    prediction = Prediction([Timeline(directory / "clips/scene.mp4", 20, segments)])
    prediction.save(directory / "results", clips=True)
    return directory


def test_predict_skips_event_clips_unless_their_directory_is_passed(data_directory, capsys):
    predictor = load_run(FORMAT_1_DIRECTORY / "recognition", "cpu")
    [result] = predictor.predict(data_directory, timeline=False).results
    assert result.video == data_directory / "clips/scene.mp4"
    assert "skipped 2 videos" in capsys.readouterr().err
    assert len(predictor.predict(data_directory / "results/clips", timeline=False).results) == 2


def test_extract_skips_event_clips(data_directory, tmp_path):
    feature_paths = extract(data_directory, tmp_path / "features", "flow")
    assert feature_paths == [tmp_path / "features/clips/scene.npy"]


def test_suggest_finds_videos_in_directory_with_user_summary_csv(data_directory):
    suggestions = suggest_annotations(data_directory, extractor="flow")
    assert set(suggestions.table["video"]) == {str(data_directory / "clips/scene.mp4")}
