"""Training-step workloads. Each `prepare_*` function builds one variant and returns its step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baselines import (
    build_pytorchvideo_slowfast,
    replace_with_torch_layers,
    split_pathways,
)
from twoview.backbones.base import normalize_frames
from twoview.backbones.build import build_backbone
from twoview.core.devices import DeviceConfig, select_device
from twoview.methods.guef import GUEF
from twoview.methods.guef_loss import GUEFLoss

Step = Callable[[], object]


def select_dtype(variant: str, device: torch.device) -> torch.dtype:
    """Return the dtype named in `variant`, or the fastest one on `device`."""
    precisions = [word for word in variant.split() if word in ("bf16", "fp32")]
    return select_device(str(device), *precisions).dtype


_PROCESS_CONTEXTS = ExitStack()  # open until the worker process exits


def _configure_runtime(variant: str, device: torch.device) -> tuple[Callable, bool]:
    """Return the autocast context factory of `variant`, and whether to use the fused optimizer.

    A `tuned` baseline gets all of twoview's optimizations outside the model.
    """
    device_config = DeviceConfig(device, select_dtype(variant, device))
    if variant.startswith("ours") or "tuned" in variant:
        _PROCESS_CONTEXTS.enter_context(device_config.retain_freed_memory())
        return device_config.autocast, True
    return partial(torch.autocast, device.type, torch.bfloat16, "fp32" not in variant), False


def _create_training_step(
    model: nn.Module, compute_loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer
) -> Step:
    def run_step() -> float:
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # synchronizes with the GPU

    model.train()
    return run_step


def _create_classifier_step(
    model: nn.Module,
    forward: Callable[[Tensor], Tensor],
    frame_count: int,
    variant: str,
    device: torch.device,
) -> Step:
    """Return a step on one view, with the paper's batch size of 2 on a GPU and 1 on a CPU."""
    batch_size = 1 if device.type == "cpu" else 2
    clips = normalize_frames(
        torch.randint(256, (batch_size, frame_count, 224, 224, 3), dtype=torch.uint8, device=device)
    )
    clips = clips if variant.startswith("ours") else clips.contiguous()
    labels = torch.zeros(batch_size, dtype=torch.long, device=device)

    autocast, fused = _configure_runtime(variant, device)

    def compute_loss() -> Tensor:
        with autocast():
            return F.cross_entropy(forward(clips).float(), labels)

    optimizer = torch.optim.SGD(
        model.to(device).parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=fused or None
    )
    return _create_training_step(model, compute_loss, optimizer)


def _create_twoview_step(name: str, frame_count: int, variant: str, device: torch.device) -> Step:
    model: Any = build_backbone(name, 101, frame_count)
    model.recompute = "recompute" in variant
    if "compiled" in variant:
        model.compile()
    return _create_classifier_step(model, model, frame_count, variant, device)


def prepare_timesformer_step(variant: str, device: torch.device, frame_count: int) -> Step:
    """Return a TimeSformer-B training step. The baseline is transformers."""
    if variant.startswith("ours"):
        return _create_twoview_step("timesformer-base", frame_count, variant, device)
    from transformers import TimesformerConfig, TimesformerForVideoClassification

    baseline_model = TimesformerForVideoClassification(
        TimesformerConfig(num_frames=frame_count, num_labels=101)
    )
    return _create_classifier_step(
        baseline_model,
        lambda clips: baseline_model(clips.transpose(1, 2)).logits,
        frame_count,
        variant,
        device,
    )


def prepare_slowfast_step(variant: str, device: torch.device) -> Step:
    """Return a SlowFast R101 training step. The baseline is pytorchvideo."""
    if variant.startswith("ours"):
        return _create_twoview_step("slowfast-r101", 64, variant, device)
    baseline_model = build_pytorchvideo_slowfast("r101", model_num_class=101)
    return _create_classifier_step(
        baseline_model, lambda clips: baseline_model(split_pathways(clips)), 64, variant, device
    )


def prepare_guef_step(variant: str, device: torch.device, feature_dim: int = 2048) -> Step:
    """Return a GUEF training step. The baseline uses torch's Conv1d and Dropout."""
    is_twoview = variant.startswith("ours")
    dtype = select_dtype(variant, device)
    model = (
        GUEF(feature_dim, 20) if is_twoview else replace_with_torch_layers(GUEF(feature_dim, 20))
    ).to(device)
    features = torch.rand(10, 320, feature_dim, device=device)
    labels = torch.eye(20, device=device)[[0, 0, 1, 1, 2, 2, 3, 4, 5, 6]]
    criterion = GUEFLoss()

    autocast, fused = _configure_runtime(variant, device)

    def compute_loss() -> Tensor:
        with autocast():
            output = model(features.to(dtype) if is_twoview else features)
        return torch.stack(list(criterion(output, labels, 0.5).values())).sum()

    return _create_training_step(
        model,
        compute_loss,
        torch.optim.Adam(model.parameters(), 5e-5, weight_decay=1e-3, fused=fused or None),
    )


def prepare_matrix_product(variant: str, device: torch.device) -> Step:
    """Return a matrix multiplication that measures the peak FLOP/s of `device`."""
    matrix_size = 3072 if device.type == "cpu" else 8192
    matrix = torch.randn(
        matrix_size, matrix_size, device=device, dtype=select_dtype(variant, device)
    )
    return lambda: (matrix @ matrix)[0, 0].item()
