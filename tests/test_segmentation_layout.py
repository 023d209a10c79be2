"""Breakfast's published layout and MS-TCN's, on small generated datasets."""

import numpy as np
import pytest

from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.localization.config import DetectorConfig
from twoview.localization.dataset import load_dataset
from twoview.predict import load_run

CLASSES = ["SIL", "pour", "stir"]
# The feature dimension, the split list's path, and the suffix of its lines.
LAYOUTS = {
    "breakfast": (64, "split1.{subset}", ""),
    "ms-tcn": (2048, "splits/{subset}.split1.bundle", ".txt"),
}


def write_dataset(directory, layout="breakfast", channels_first=True):
    """Write six videos, of which one has 64 frames. Return their labels and features by file."""
    feature_dim, list_pattern, suffix = LAYOUTS[layout]
    for name in ("features", "groundTruth", "transcripts", "splits"):
        (directory / name).mkdir(parents=True)
    (directory / "mapping.txt").write_text("".join(f"{i} {c}\n" for i, c in enumerate(CLASSES)))
    names = [f"P{index:02}_cam01_tea" for index in range(6)]
    expected = {}
    for index, name in enumerate(names):
        transcript = [0, 1, 2, 1, 0]
        labels = np.repeat(transcript, [1, 20, 13 + 7 * index, 11, 5])
        rows = np.random.default_rng(index).random((len(labels), feature_dim), np.float32)
        rows[np.arange(len(labels)), labels] += 3
        np.save(directory / f"features/{name}.npy", rows.T.copy() if channels_first else rows)
        for subdirectory, indices in (("groundTruth", labels), ("transcripts", transcript)):
            text = "".join(f"{CLASSES[label]}\n" for label in indices)
            (directory / subdirectory / f"{name}.txt").write_text(text)
        expected[f"features/{name}.npy"] = labels, rows
    for subset, other_subset, members in (
        ("train", "test", names[2:]),
        ("test", "train", names[:2]),
    ):
        text = "".join(f"{name}{suffix}\n" for name in members)
        (directory / list_pattern.format(subset=subset)).write_text(text)
        (directory / list_pattern.replace("1", "2").format(subset=other_subset)).write_text(text)
    return expected


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_with_one_class_for_each_row(tmp_path, capsys, layout, channels_first):
    expected = write_dataset(tmp_path, layout, channels_first)
    dataset, _ = load_dataset(tmp_path, DetectorConfig())
    warnings = capsys.readouterr().err
    assert "one frame counts as 1 s" in warnings and "label_fps=" in warnings
    assert "not read" not in warnings
    videos = dataset.ground_truth.videos
    assert [video.subset for video in videos] == 2 * ["test"] + 4 * ["train"]
    assert dataset.ground_truth.classes == CLASSES
    for video, sample in zip(videos, dataset.create_samples(videos, "auto"), strict=True):
        labels, rows = expected[video.name]
        np.testing.assert_array_equal(sample.features.read_rows(), rows)
        _, starts, ends = sample.events[sample.events[:, 1].argsort()].T
        assert [*starts, len(labels)] == [0, *ends]
        assert np.isin(starts, np.flatnonzero(np.diff(labels, prepend=-1))).all()


def test_label_fps_sets_the_rate_of_labels_and_features(tmp_path, capsys):
    expected = write_dataset(tmp_path)
    dataset, _ = load_dataset(tmp_path, DetectorConfig(label_fps=15, snippet_stride=2))
    assert "frame rate is unknown" not in capsys.readouterr().err
    assert dataset.feature_spec["snippet_seconds"] == pytest.approx(2 / 15)
    video = dataset.ground_truth.videos[0]
    labels, rows = expected[video.name]
    assert video.seconds == len(labels) / 15
    [sample] = dataset.create_samples([video], "auto")
    np.testing.assert_array_equal(sample.features.read_rows(), rows[::2])
    assert sample.events[:, 2].max() == pytest.approx(len(labels) / 2)


def test_run_predicts_on_channels_first_files_at_its_frame_rate(tmp_path):
    expected = write_dataset(tmp_path / "data")
    settings = {"label_fps": 15, "steps": 5, "calibration_folds": 0}
    run = train("localization", tmp_path / "data", tmp_path / "run", **settings)
    name, (labels, _) = next(iter(expected.items()))
    [timeline] = load_run(run.folder).predict(tmp_path / "data" / name).results
    assert timeline.seconds == pytest.approx(len(labels) / 15)


def test_snippet_seconds_is_rejected_if_it_conflicts_with_the_frame_rate(tmp_path):
    write_dataset(tmp_path)
    with pytest.raises(TwoviewError, match="snippet_seconds=0.2.*set label_fps="):
        load_dataset(tmp_path, DetectorConfig(snippet_seconds=0.2))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("groundTruth/P00_cam01_tea.txt", "SIL\nSIL\nboil\n", "line 3: 'boil' is not in mapping"),
        ("groundTruth/P00_cam01_tea.txt", "", "is empty"),
        ("groundTruth/P00_cam01_tea.txt", "SIL\n" * 30, "50 snippets of 1 s do not match"),
        ("mapping.txt", "0 SIL\npour\n", "line 2: expected 'INDEX NAME'"),
        ("labels.csv", "video,label\nP00_cam01_tea,pour\n", "several sources"),
    ],
)
def test_layout_rejects_inconsistent_files(tmp_path, file, text, message):
    write_dataset(tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(TwoviewError, match=message):
        load_dataset(tmp_path, DetectorConfig())
