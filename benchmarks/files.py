"""Workloads for video loading and detection scoring."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.baselines import compute_reference_map
from twoview.backbones.base import PIXEL_MEAN, PIXEL_STD, normalize_frames
from twoview.core.thresholds import DEFAULT_THRESHOLDS
from twoview.data.detections import read_detections
from twoview.data.formats.activitynet import read_annotations
from twoview.evaluation.detection import score_detections
from twoview.methods.sampling import two_view_indices
from twoview.video.index import index_videos
from twoview.video.io import read_frames
from twoview.video.transforms import resize_frame, sample_random_crop
from twoview.video.writing import write_video


def _load_views_with_decord(path: Path, rng: np.random.Generator) -> torch.Tensor:
    """Load two views like a typical loader: get_batch, cast to float, resize, crop, normalize."""
    import decord

    reader = decord.VideoReader(str(path), num_threads=1)
    short_side = rng.integers(256, 321)
    views = []
    for indices in two_view_indices(len(reader), 32):
        frames = torch.from_numpy(reader.get_batch(indices).asnumpy()).permute(0, 3, 1, 2).float()
        frames = F.interpolate(
            frames, scale_factor=short_side / min(frames.shape[2:]), mode="bilinear"
        )
        views.append((frames[..., :224, :224] / 255 - PIXEL_MEAN) / PIXEL_STD)
    return torch.stack(views)


def upscale_clips(clips: list[Path], output_directory: Path, height: int) -> list[Path]:
    """Re-encode `clips` as H.264 at `height` pixels, adding noise for a realistic decoding cost."""
    width = height * 16 // 9
    paths = [output_directory / f"{clip.stem}-{height}.mp4" for clip in clips]
    for clip, path, info in zip(clips, paths, index_videos(clips), strict=True):
        if not path.exists():
            noise = np.random.default_rng(0).integers(-6, 7, (8, height, width, 1), np.int16)
            frames = enumerate(read_frames(clip, range(info.frames)))
            noisy_frames = (
                resize_frame(frame, height, width) + noise[i % 8] for i, frame in frames
            )
            write_video(path, (frame.clip(0, 255).astype(np.uint8) for frame in noisy_frames))
    return paths


def prepare_video_loading(
    variant: str, device: torch.device, data_directory: Path, upscale_directory: Path | None = None
) -> Callable:
    """Return a step that loads indexed videos on one thread, as a DataLoader worker does."""
    import cv2

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    paths = sorted((data_directory / "ucf101").rglob("*.avi"))[7::15][:20]
    paths = upscale_clips(paths[:2], upscale_directory, 720) if upscale_directory else paths
    video_infos = index_videos(paths)

    def load_videos() -> None:
        rng = np.random.default_rng(0)
        for path, info in zip(paths, video_infos, strict=True):
            if variant != "ours":
                _load_views_with_decord(path, rng)
                continue
            crop = sample_random_crop(info.height, info.width, 224, False, rng)
            normalize_frames(
                torch.from_numpy(read_frames(path, two_view_indices(info.frames, 32), crop, info))
            )

    return load_videos


def prepare_map_scoring(variant: str, device: torch.device, data_directory: Path) -> Callable:
    """Return a step that computes mAP at seven tIoU thresholds from in-memory tables."""
    ground_truth = read_annotations(
        data_directory / "thumos14/annotations/actionformer_thumos14.json"
    )
    ground_truth = ground_truth.select_videos(ground_truth.get_subset("test"))
    detections = read_detections(data_directory / "thumos14/detections/pmil_base.json")
    if variant == "ours":
        return lambda: score_detections(ground_truth, detections)
    return lambda: compute_reference_map(
        ground_truth.segments, ground_truth.ambiguous, detections, DEFAULT_THRESHOLDS
    )
