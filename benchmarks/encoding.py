"""Workloads that encode video files. Models are preloaded, and nothing else is cached."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import torch
import transformers

from benchmarks.files import upscale_clips
from twoview.backbones.build import build_backbone
from twoview.backbones.checkpoints import IMAGENET_STATISTICS
from twoview.core.devices import select_device
from twoview.data.annotation_set import Video
from twoview.features.extraction import ExtractionPipeline, require_all_extracted
from twoview.features.extractors import load_extractor
from twoview.features.store import DEFAULT_EXTRACTOR
from twoview.presets import create_config
from twoview.recognition.dataset import ClipSample
from twoview.recognition.linear_probe import LEARNERS
from twoview.training.distributed import DistributedContext
from twoview.video.index import index_videos


def _decode_frames(path: Path) -> Iterator[av.VideoFrame]:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        yield from container.decode(video=0)


def _preprocess_images(images: list[np.ndarray], model: torch.nn.Module) -> torch.Tensor:
    mean, std = torch.tensor(IMAGENET_STATISTICS)
    pixels = (torch.from_numpy(np.stack(images)) / 255 - mean) / std
    return pixels.movedim(-1, 1).to(next(model.parameters()))


def _load_transformers_model(
    model_class: type, name: str, variant: str, device: torch.device
) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.float32 if "fp32" in variant else torch.bfloat16
    return model_class.from_pretrained(name, dtype=dtype).to(device).eval().requires_grad_(False)


def select_videos(name: str, data_directory: Path, temporary_directory: Path) -> list[Path]:
    """Return the input videos of the workload `extract-<name>`."""
    clips = sorted((data_directory / "ucf101").rglob("*.avi"))
    if name == "room":
        return sorted((data_directory / "room").rglob("*.mp4"))[1::7]
    if name == "clips":
        return clips[3::8]
    return upscale_clips(
        clips[7::100][: 3 if name == "1080p" else 1],
        temporary_directory,
        {"1080p": 1080, "4k": 2160}[name],
    )


def prepare_extraction(
    variant: str, device: torch.device, name: str, data_directory: Path, temporary_directory: Path
) -> Callable:
    """Return a step that extracts snippet features.

    The baseline is a typical transformers script: DINOv2-small on the center frame of every 16,
    without optical flow.
    """
    os.environ["TWOVIEW_CACHE"] = str(temporary_directory)
    paths = select_videos(name, data_directory, temporary_directory)
    if variant.startswith("ours"):
        device_config = select_device(str(device), variant.partition(" ")[2] or "auto")
        pipeline = ExtractionPipeline(load_extractor(DEFAULT_EXTRACTOR, device_config))

        def encode_with_twoview() -> None:
            output_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
            require_all_extracted(
                pipeline.extract_videos(
                    paths, {path: output_directory / f"{path.stem}.npy" for path in paths}
                )
            )

        return encode_with_twoview
    model = _load_transformers_model(transformers.AutoModel, DEFAULT_EXTRACTOR, variant, device)

    def encode_with_transformers() -> None:
        for path in paths:
            center_frames = itertools.islice(_decode_frames(path), 8, None, 16)
            images = (
                frame.to_ndarray(width=182, height=140, format="rgb24") for frame in center_frames
            )
            while batch := list(itertools.islice(images, 16)):
                model(_preprocess_images(batch, model)).pooler_output.cpu()

    return encode_with_transformers


def prepare_clip_encoding(
    variant: str, device: torch.device, data_directory: Path, temporary_directory: Path
) -> Callable:
    """Return a step that encodes twelve clips.

    The baseline averages X-CLIP's class token over the center crops of 8 frames.
    """
    os.environ["TWOVIEW_CACHE"] = str(temporary_directory)
    paths = [
        *sorted((data_directory / "ucf101").rglob("*.avi"))[::50],
        *sorted((data_directory / "gestures").rglob("*.mp4"))[::56],
    ]
    if variant.startswith("peer"):
        name = create_config("recognition").weights
        model = _load_transformers_model(
            transformers.XCLIPModel, name, variant, device
        ).vision_model

        def encode_with_transformers() -> None:
            for frames in (list(_decode_frames(path)) for path in paths):
                width = round(224 * frames[0].width / frames[0].height)
                sampled_frames = (frames[i] for i in np.linspace(0, len(frames) - 1, 8).astype(int))
                images = (
                    f.to_ndarray(width=width, height=224, format="rgb24") for f in sampled_frames
                )
                center_crops = [image[:, width // 2 - 112 :][:, :224] for image in images]
                model(_preprocess_images(center_crops, model)).pooler_output.mean(0).cpu()

        return encode_with_transformers
    backbone, _, precision = variant.replace("ours", "video-probe").partition(" ")
    config = create_config("recognition", backbone=backbone)
    probe = build_backbone(backbone, 10, config.frames, config.weights)
    device_config = select_device(str(device), precision or "auto")
    learner = LEARNERS[type(config)](probe, config, DistributedContext(device_config))

    def encode_with_twoview() -> None:
        learner.clear_cache()
        shutil.rmtree(temporary_directory / "summaries-1", ignore_errors=True)
        (temporary_directory / "video-index-1.sqlite").unlink(missing_ok=True)
        pairs = zip(paths, index_videos(paths), strict=True)
        learner.compute_logits(
            [ClipSample(Video(p.name, (), path=p), info) for p, info in pairs], ()
        )

    return encode_with_twoview
