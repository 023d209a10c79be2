"""Baselines for benchmarks and tests: other libraries, and reference implementations."""

import sys
import types
from collections.abc import Sequence
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from twoview.methods.layers import Dropout, TemporalConv


def build_pytorchvideo_slowfast(size: str, **options: int) -> nn.Module:
    """Build pytorchvideo's SlowFast; `size` is "r50" or "r101"."""
    # Only the detection head uses torchvision, and only a loss uses TorchScript (removed).
    stub_module = types.ModuleType("torchvision.ops")
    stub_module.RoIAlign = None  # type: ignore[attr-defined]
    sys.modules["torchvision.ops"] = stub_module
    try:
        with mock.patch("torch.jit.script", lambda function: function, create=True):
            from pytorchvideo.models import hub
    finally:
        del sys.modules["torchvision.ops"]
    return {"r101": hub.slowfast_16x8_r101_50_50, "r50": hub.slowfast_r50}[size](**options)


def split_pathways(clips: Tensor) -> list[Tensor]:
    """Return the slow and fast pathway inputs for `clips` of shape (B, C, T, H, W)."""
    frame_count = clips.shape[2]
    return [clips[:, :, torch.linspace(0, frame_count - 1, frame_count // 4).long()], clips]


class _ChannelsLastConv1d(nn.Conv1d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mT).mT


def replace_with_torch_layers(model: nn.Module) -> nn.Module:
    """Replace the layers of `model` in place with torch's Conv1d and Dropout, as used by DELU."""
    for name, layer in model.named_children():
        if isinstance(layer, TemporalConv):
            in_channels = layer.in_features // layer.kernel_size
            setattr(
                model,
                name,
                _ChannelsLastConv1d(
                    in_channels, layer.out_features, layer.kernel_size, padding="same"
                ),
            )
        elif isinstance(layer, Dropout):
            setattr(model, name, nn.Dropout(layer.p))
        else:
            replace_with_torch_layers(layer)
    return model


def _compute_ious(start: float, end: float, segments: pd.DataFrame) -> np.ndarray:
    starts, ends = segments[["start", "end"]].to_numpy().T
    intersection = (np.minimum(end, ends) - np.maximum(start, starts)).clip(0)
    union = (end - start) + (ends - starts) - intersection
    return np.divide(intersection, union, out=np.zeros(len(segments)), where=union > 0)


def compute_reference_map(
    segments: pd.DataFrame,
    ambiguous: pd.DataFrame,
    detections: pd.DataFrame,
    thresholds: Sequence[float],
    protocol: str = "seconds",
) -> list[float]:
    """Return the mAP at each of `thresholds`, with the ActivityNet toolkit's matching loop."""
    if protocol == "snippets":
        segments, ambiguous, detections = (
            table.assign(
                start=(table["start"] * 25 / 16).round(), end=(table["end"] * 25 / 16).round()
            )
            for table in (segments, ambiguous, detections)
        )
    ambiguous_by_video = dict(list(ambiguous.groupby("video")))
    average_precisions = []
    for label, class_segments in segments.groupby("label"):
        by_video = class_segments.groupby("video")
        matched_segments = set()
        outcomes: dict[float, list[bool]] = {threshold: [] for threshold in thresholds}
        ranked = detections[detections["label"] == label].sort_values(
            "score", ascending=False, kind="stable"
        )
        for _, detection in ranked.iterrows():
            video = detection["video"]
            start = detection["start"]
            end = detection["end"]
            is_ambiguous = (
                video in ambiguous_by_video
                and _compute_ious(start, end, ambiguous_by_video[video]).any()
            )
            if is_ambiguous and protocol == "snippets":
                continue
            ious = _compute_ious(
                start,
                end,
                by_video.get_group(video) if video in by_video.groups else class_segments[:0],
            )
            order = ious.argsort(kind="stable")[::-1]
            for threshold in thresholds:
                candidates = (
                    i
                    for i in order
                    if ious[i] >= threshold and (threshold, video, i) not in matched_segments
                )
                match = next(candidates, None)
                matched_segments.add((threshold, video, match))
                if match is not None or not is_ambiguous:
                    outcomes[threshold].append(match is not None)
        average_precisions.append(
            [
                _compute_average_precision(true_positives, len(class_segments))
                for true_positives in outcomes.values()
            ]
        )
    return (100 * np.mean(average_precisions, 0)).tolist()


def _compute_average_precision(true_positives: list[bool], positive_count: int) -> float:
    precision = np.cumsum(true_positives) / np.arange(1, len(true_positives) + 1)
    return sum(
        precision[i:].max() / positive_count
        for i, is_true_positive in enumerate(true_positives)
        if is_true_positive
    )
