"""Shared fixtures, paths and Hypothesis profiles."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from twoview.backbones.checkpoints import download_hub_model, write_weights_file
from twoview.backbones.vit import ViT
from twoview.core.errors import TwoviewError
from twoview.data.synthetic import write_clips, write_features

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("unshrunk", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")

REPOSITORY_ROOT = Path(__file__).parent.parent
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests" / "stored" / "format-1"
INJECTION_STRING = '</script><img src=x onerror="document.title=1"> $\\x$ 100% & =1+1'
SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))


def run_cli(*arguments, expect_failure=False, **options):
    """Run the installed `twoview` command. Return stdout, or stderr if `expect_failure` is true."""
    result = subprocess.run(
        [SCRIPTS_DIRECTORY / "twoview", *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert bool(result.returncode) == expect_failure, result.stderr
    return result.stderr if expect_failure else result.stdout


def download_model_or_skip(name):
    """Return the directory of the hub model `name`, or skip the test if the download fails."""
    try:
        return download_hub_model(name)
    except TwoviewError:
        pytest.skip(f"{name} cannot be downloaded from the hub")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    os.environ["TWOVIEW_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("the dataset directory ../shared/data does not exist")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def clip_directory(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), per_class=6)


@pytest.fixture(scope="session")
def feature_directory(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("features"))


@pytest.fixture(scope="session")
def tiny_vit_path(tmp_path_factory):
    import torch

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("vit") / "vit.safetensors"
    write_weights_file(path, ViT(64, depth=1).state_dict(), {})
    return str(path)
