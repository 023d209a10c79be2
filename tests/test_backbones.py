"""Backbone outputs against transformers and pytorchvideo, and checkpoint loading."""

import re

import pytest
import torch
import transformers
from conftest import download_model_or_skip

from benchmarks.baselines import build_pytorchvideo_slowfast, split_pathways
from twoview.backbones.base import PIXEL_MEAN, PIXEL_STD
from twoview.backbones.build import build_backbone
from twoview.backbones.checkpoints import read_checkpoint, write_weights_file
from twoview.backbones.i3d import I3D, load_i3d
from twoview.backbones.vit_weights import load_vit
from twoview.core.errors import TwoviewError

BACKBONE_NAMES = ["timesformer-pico", "slowfast-tiny", "motion-probe"]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@torch.no_grad()
def perturb_weights(model):
    """Add noise to every weight, because an initial value such as zero could mask a bug."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += (
                0.1 * torch.rand_like(tensor)
                if "running_var" in name
                else 0.01 * torch.randn_like(tensor)
            )
    return model.eval()


@torch.no_grad()
def test_timesformer_base_logits_match_transformers(tmp_path):
    config = transformers.TimesformerConfig(num_frames=8, num_labels=400)
    reference_model = perturb_weights(transformers.TimesformerForVideoClassification(config))
    reference_model.save_pretrained(tmp_path)
    embeddings = reference_model.timesformer.embeddings
    embeddings.time_embeddings.data = embeddings.time_embeddings.repeat_interleave(4, 1)
    reference_model.config.num_frames = 32
    clip = torch.randn(1, 3, 32, 224, 224)
    model = build_backbone("timesformer-base", 400, 32, tmp_path).eval()
    assert compute_relative_error(model(clip), reference_model(clip.transpose(1, 2)).logits) < 1e-4


def test_timesformer_loads_the_official_checkpoint_and_matches_transformers_gradients(tmp_path):
    dimensions = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    config = transformers.TimesformerConfig(image_size=32, num_frames=4, num_labels=5, **dimensions)
    reference_model = perturb_weights(transformers.TimesformerForVideoClassification(config))
    reference_model.save_pretrained(tmp_path)
    official_weights = {
        f"model.{k}": v
        for k, v in build_backbone("timesformer-tiny", 5, 4, tmp_path).state_dict().items()
    }
    layer_pattern = (
        r"norm1|attn\.qkv|attn\.proj|temporal_(norm1|attn\.qkv|attn\.proj|fc)|norm2|mlp\.fc[12]"
    )
    module_pattern = rf"patch_embed\.proj|norm|head|blocks\.\d+\.({layer_pattern})"
    key_pattern = rf"model\.(cls_token|(pos|time)_embed|({module_pattern})\.\w+)"
    assert all(re.fullmatch(key_pattern, name) for name in official_weights)
    torch.save(
        {"model_state": official_weights, "epoch": 15, "cfg": "text"}, tmp_path / "official.pyth"
    )

    model = build_backbone("timesformer-tiny", 5, 4, tmp_path / "official.pyth")
    clips = torch.randn(2, 3, 4, 32, 32)
    model(clips).square().sum().backward()
    reference_model(clips.transpose(1, 2)).logits.square().sum().backward()
    assert (
        compute_relative_error(
            model.pos_embed.grad, reference_model.timesformer.embeddings.position_embeddings.grad
        )
        < 1e-4
    )
    dense = reference_model.timesformer.encoder.layer[0].temporal_dense
    assert compute_relative_error(model.blocks[0].temporal_fc.weight.grad, dense.weight.grad) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize(
    ("size", "frame_count", "image_size"), [("r101", 64, 256), ("r50", 32, 224)]
)
def test_slowfast_logits_match_pytorchvideo(tmp_path, size, frame_count, image_size):
    reference_model = perturb_weights(build_pytorchvideo_slowfast(size))
    torch.save({"model_state": reference_model.state_dict()}, tmp_path / "zoo.pyth")
    model = build_backbone(f"slowfast-{size}", 400, frame_count, tmp_path / "zoo.pyth").eval()
    clip = torch.randn(1, 3, frame_count, image_size, image_size)
    logits = model(clip)
    assert compute_relative_error(logits, reference_model(split_pathways(clip))) < 1e-4
    assert (
        compute_relative_error(logits, model(clip[:, :, :8])) > 1e-3
    )  # the logits depend on the input


@torch.no_grad()
@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_load_vit_tokens_match_transformers(tmp_path, family):
    dimensions = {
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "image_size": 64,
    }
    config = getattr(transformers, f"{family}Config")(
        patch_size=16, intermediate_size=512, layer_norm_eps=1e-6, **dimensions
    )
    reference_model = perturb_weights(getattr(transformers, f"{family}Model")(config))
    reference_model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]}'
    )
    pixels = torch.rand(2, 3, 64, 64)
    channel_std = torch.tensor([1.0, 2, 3]).view(3, 1, 1)
    tokens = load_vit(read_checkpoint(tmp_path))((pixels - PIXEL_MEAN) / PIXEL_STD)
    assert (
        compute_relative_error(
            tokens, reference_model((pixels - channel_std / 10) / channel_std).last_hidden_state
        )
        < 1e-4
    )


@torch.no_grad()
def test_timesformer_initializes_from_hub_image_models():
    directory = download_model_or_skip("facebook/dinov2-small")
    pixels = torch.rand(1, 3, 112, 112)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    expected_features = transformers.AutoModel.from_pretrained(directory)(
        (pixels - mean) / std
    ).pooler_output
    static_clip = ((pixels - PIXEL_MEAN) / PIXEL_STD)[:, :, None].expand(-1, -1, 2, -1, -1)
    assert (
        compute_relative_error(
            build_backbone("timesformer-small", 5, 2, directory).extract_features(static_clip),
            expected_features,
        )
        < 1e-4
    )
    timm_directory = download_model_or_skip("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    # The pretrained classification head is loaded.
    assert build_backbone("timesformer-tiny", 1000, 2, timm_directory)(static_clip).std() > 0.1


@torch.no_grad()
def test_slowfast_initializes_the_slow_pathway_from_a_resnet():
    directory = download_model_or_skip("timm/resnet50.a1_in1k")
    clip = torch.randn(1, 3, 8, 64, 64)
    model = build_backbone("slowfast-r50", 5, 8, directory).eval()
    masked_clip = clip.clone()
    masked_clip[:, :, 1:-1] = 0  # frames that only the fast pathway samples
    embedding = model.extract_features(clip)
    masked_embedding = model.extract_features(masked_clip)
    assert embedding[:, :2048].any()
    assert embedding[:, :2048].equal(masked_embedding[:, :2048])
    assert not embedding[:, 2048:].equal(masked_embedding[:, 2048:])
    with pytest.raises(TwoviewError, match="missing: slow.3.6"):
        build_backbone("slowfast-r101", 5, 8, directory)


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_checkpoint_loading_is_strict_and_lists_mismatched_keys(tmp_path, name):
    weights = perturb_weights(build_backbone(name, 4, 8)).state_dict()
    path = tmp_path / "w.safetensors"
    write_weights_file(path, weights, {})
    torch.testing.assert_close(build_backbone(name, 4, 8, path).state_dict(), weights)
    assert build_backbone(name, 9, 8, path)(torch.randn(2, 3, 8, 32, 32)).shape == (2, 9)
    missing_key = next(key for key in weights if "norm" in key)
    write_weights_file(
        path, {k.replace(missing_key, "unknown_key"): v for k, v in weights.items()}, {}
    )
    with pytest.raises(
        TwoviewError, match=f"(?s)w.safetensors.*missing: {missing_key}.*unexpected: unknown_key"
    ):
        build_backbone(name, 4, 8, path)


def test_checkpoint_loading_does_not_execute_pickled_code(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"model_state": PicklePayload()}, tmp_path / "bad.pyth")
    with pytest.raises(TwoviewError, match="bad.pyth"):
        build_backbone("slowfast-tiny", 3, 8, tmp_path / "bad.pyth")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", BACKBONE_NAMES[:2])
def test_recompute_preserves_gradients_and_batch_norm_statistics(name):
    results = []
    clips = torch.randn(2, 3, 8, 32, 32)
    for recompute in (False, True):
        torch.manual_seed(0)
        model = perturb_weights(build_backbone(name, 3, 8)).train()
        model.recompute = recompute
        model(clips).square().sum().backward()
        results.append(
            [*(p.grad for p in model.parameters()), *(b for b in model.buffers() if b.ndim)]
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", BACKBONE_NAMES[:2])
def test_bf16_logits_are_close_to_fp32(name):
    model = perturb_weights(build_backbone(name, 30, 8))
    clips = torch.randn(2, 3, 8, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        bf16_logits = model(clips)
    assert compute_relative_error(bf16_logits.float(), model(clips)) < 0.03


def test_load_i3d_reads_the_standard_state_dict_layout(tmp_path):
    weights = I3D(2).state_dict() | {"logits.conv3d.weight": torch.zeros(400, 1024, 1, 1, 1)}
    assert weights["Mixed_5c.b1b.conv3d.weight"].shape == (384, 192, 3, 3, 3)
    torch.save({k: v for k, v in weights.items() if "tracked" not in k}, tmp_path / "flow.pt")
    assert load_i3d(tmp_path / "flow.pt", 2)["Mixed_3b"].b0.conv3d.weight.equal(
        weights["Mixed_3b.b0.conv3d.weight"]
    )
    with pytest.raises(TwoviewError, match="Conv3d_1a_7x7.conv3d.weight is"):
        load_i3d(tmp_path / "flow.pt", 3)
