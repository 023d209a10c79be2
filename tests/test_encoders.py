"""Each encoder family against its transformers implementation, and int8 against fp32."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import download_model_or_skip, run_cli
from safetensors.torch import load_file

from twoview.backbones.base import normalize_frames
from twoview.backbones.build import build_backbone
from twoview.backbones.encoders import Encoder, read_encoder
from twoview.core.devices import select_device
from twoview.core.environment import load_settings
from twoview.core.errors import TwoviewError
from twoview.experiment import train
from twoview.features.extraction import ExtractionPipeline, extract
from twoview.features.extractors import load_extractor
from twoview.predict import load_run

# Attention heads of 16 channels, which twoview's ViT class does not support.
TRANSFORMER_CONFIG = {
    "hidden_size": 48,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
}
VISION_CONFIG = TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 8}
TEXT_TOWER_CONFIG = {
    "text_config": TRANSFORMER_CONFIG | {"vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
}
XCLIP_CONFIG = {"num_frames": 4, "mit_hidden_size": 512, "mit_intermediate_size": 8}
MODEL_CONFIGS = {
    "Dinov2": VISION_CONFIG,
    "Dinov2WithRegisters": VISION_CONFIG,
    "DINOv3ViT": VISION_CONFIG | {"num_register_tokens": 2},
    "ViT": VISION_CONFIG,
    "CLIP": TEXT_TOWER_CONFIG | {"vision_config": VISION_CONFIG},
    "Siglip": TEXT_TOWER_CONFIG | {"vision_config": VISION_CONFIG},
    "XCLIP": TEXT_TOWER_CONFIG
    | {"vision_config": VISION_CONFIG | XCLIP_CONFIG, "prompt_layers": 1},
    "VideoMAE": VISION_CONFIG | {"num_frames": 4},
    "VJEPA2": TRANSFORMER_CONFIG
    | {"crop_size": 32, "patch_size": 8, "frames_per_clip": 4}
    | {"pred_hidden_size": 48, "pred_num_attention_heads": 3, "pred_num_hidden_layers": 1},
}
PIXEL_STATISTICS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}


def save_random_model(name, model_directory, head="Model"):
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**MODEL_CONFIGS[name])
    getattr(transformers, f"{name}{head}")(config).save_pretrained(model_directory)
    (model_directory / "preprocessor_config.json").write_text(json.dumps(PIXEL_STATISTICS))
    return model_directory


@torch.no_grad()
def assert_patch_tokens_match(model_directory, frame_count, image_size):
    preprocessor_config = json.loads(
        next(model_directory.glob("*preprocessor_config.json")).read_text()
    )
    mean, std = (torch.tensor(preprocessor_config[name]) for name in PIXEL_STATISTICS)
    torch.manual_seed(0)
    clip = torch.randint(256, (1, frame_count, image_size, image_size, 3), dtype=torch.uint8)
    actual = Encoder(read_encoder(model_directory)).eval()(normalize_frames(clip))[0, :, 1:]

    model = transformers.AutoModel.from_pretrained(model_directory, dtype=torch.float32).eval()
    model_type = model.config.model_type
    pixels = ((clip / 255 - mean) / std).movedim(-1, 2)
    model = getattr(model, "vision_model", model)
    expected = model(
        pixels if model_type in ("videomae", "vjepa2") else pixels[0]
    ).last_hidden_state
    expected = model.post_layernorm(expected) if model_type in ("clip", "xclip") else expected
    expected = expected.reshape(len(actual), -1, actual.shape[-1])[:, -actual.shape[1] :]
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_encoder_family_matches_transformers_and_supports_both_tasks(
    clip_directory, tmp_path, name
):
    model_directory = save_random_model(name, tmp_path / "model")
    assert_patch_tokens_match(model_directory, frame_count=4, image_size=32)
    video = clip_directory / "sway/sway_00.mp4"
    run = train(
        "recognition",
        clip_directory,
        tmp_path / "run",
        weights=model_directory,
        calibration_folds=0,
    )
    [feature_path] = extract(video, tmp_path / "features", str(model_directory))
    assert np.load(feature_path).shape[1] == 48 + 132
    assert np.isfinite(np.load(feature_path)).all()
    model_directory.rename(tmp_path / "moved")
    assert load_run(run.folder).predict(video).results[0].label == "sway"


@pytest.mark.parametrize(
    ("name", "frame_count", "image_size"),
    [
        ("facebook/dinov2-small", 1, 224),
        ("facebook/dinov2-with-registers-small", 1, 224),
        ("google/siglip2-base-patch16-224", 1, 224),
        ("microsoft/xclip-base-patch32", 8, 224),
        ("facebook/vjepa2-vitl-fpc64-256", 2, 256),
    ],
)
def test_pretrained_encoder_tokens_match_transformers(name, frame_count, image_size):
    assert_patch_tokens_match(download_model_or_skip(name), frame_count, image_size)


def test_encoder_loading_rejects_incompatible_checkpoints(tmp_path):
    model_directory = save_random_model("ViT", tmp_path)
    with pytest.raises(TwoviewError, match="heads of 64"):
        build_backbone("motion-probe", 3, 4, model_directory)
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(TwoviewError, match="missing: .*2"):
        Encoder(read_encoder(model_directory))
    (model_directory / "preprocessor_config.json").unlink()
    with pytest.raises(TwoviewError, match="how its pixels are normalised"):
        read_encoder(model_directory)


@pytest.mark.parametrize(
    ("name", "head"),
    [("XCLIP", "Model"), ("VJEPA2", "Model"), ("VJEPA2", "ForVideoClassification")],
)
def test_distributed_fine_tuning_with_recompute_matches_one_process(
    clip_directory, tmp_path, name, head
):
    settings = {
        "backbone": "transformers",
        "weights": save_random_model(name, tmp_path / "model", head),
    }
    settings |= {"epochs": 1, "frames": 4, "optimizer": "sgd", "lr": 0.1, "precision": "fp32"}
    settings |= {"device": "cpu"}
    expected_weights = load_file(
        train("gag-demo", clip_directory, tmp_path / "single", **settings).weights
    )
    distributed_run = train(
        "gag-demo",
        clip_directory,
        tmp_path / "distributed",
        processes=2,
        recompute=True,
        **settings,
    )
    torch.testing.assert_close(
        load_file(distributed_run.weights), expected_weights, atol=1e-4, rtol=1e-3
    )
    initial_weights = build_backbone("transformers", 3, 4, settings["weights"]).state_dict()
    assert (
        sum(not initial_weights[key].equal(expected_weights[key]) for key in initial_weights) > 20
    )


@pytest.mark.parametrize("name", ["XCLIP", "VJEPA2"])
def test_recompute_saves_fewer_activations(tmp_path, name):
    model = build_backbone("transformers", 3, 4, save_random_model(name, tmp_path))
    saved_sizes = []
    for recompute in (False, True):
        model.set_recompute(recompute)
        sizes = []
        saved_sizes.append(sizes)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=sizes: s.append(t.numel()), print
        ):
            model(torch.randn(2, 3, 4, 32, 32))
    assert sum(saved_sizes[1]) < sum(saved_sizes[0]) / 2


def test_int8_features_match_fp32_and_a_corrupt_engine_is_rebuilt(
    shared_directory, tmp_path, monkeypatch
):
    name = "facebook/dinov2-small"
    download_model_or_skip(name)
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))
    videos = sorted((shared_directory / "golf").rglob("*.mp4"))[:6]
    features_by_precision = {}
    for precision in ("auto", "fp32"):
        pipeline = ExtractionPipeline(load_extractor(name, select_device("cpu", precision)))
        files = pipeline.extract_videos(
            videos, {v: tmp_path / precision / f"{v.stem}.npy" for v in videos}
        )
        features_by_precision[precision] = torch.from_numpy(
            np.concatenate(list(map(np.load, files)))[:, :384]
        ).float()
    feature_mean = features_by_precision["fp32"].mean(0)
    assert not features_by_precision["auto"].equal(features_by_precision["fp32"])
    assert (
        F.cosine_similarity(
            features_by_precision["auto"] - feature_mean,
            features_by_precision["fp32"] - feature_mean,
        ).mean()
        > 0.9
    )

    [engine] = (load_settings().cache / "engines-1").glob("*.onnx")
    engine.write_bytes(engine.read_bytes()[:999])
    run_cli("extract", videos[0], "--out", tmp_path / "repeated")
    [repeated_path] = (tmp_path / "repeated").glob("*.npy")
    assert np.allclose(
        np.load(repeated_path), np.load(tmp_path / "auto" / repeated_path.name), atol=0.05
    )
