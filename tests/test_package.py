"""Consistency of the exports, notebooks, documentation and wheel."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pytest
from conftest import REPOSITORY_ROOT, SCRIPTS_DIRECTORY

from twoview.presets import PRESETS, list_setting_names, tabulate_settings


def test_exported_modules_match_the_notebooks(tmp_path):
    """Exporting into an empty directory also detects a module whose notebook was deleted."""
    shutil.copytree(REPOSITORY_ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(REPOSITORY_ROOT / "pyproject.toml", tmp_path)
    subprocess.run([SCRIPTS_DIRECTORY / "nbdev-export"], cwd=tmp_path, check=True)
    exported, committed = (
        {str(path.relative_to(root)): path.read_bytes() for path in root.glob("twoview/**/*.py")}
        for root in (tmp_path, REPOSITORY_ROOT)
    )
    stale_modules = [
        name for name in exported | committed if exported.get(name) != committed.get(name)
    ]
    assert exported, "Run: make export"
    assert not stale_modules, "Run: make export"


@pytest.mark.parametrize("task", ["recognition", "localization"])
def test_training_notebook_lists_every_setting(task):
    cells = nbformat.read(REPOSITORY_ROOT / f"nbs/experiments/train_{task}.ipynb", 4).cells
    [cell] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    names = ["preset", "data", "out", *list_setting_names(task)]
    assert cell.source.splitlines() == ["# Parameters", *(f"{name} = None" for name in names)]


def test_settings_page_documents_every_setting_and_preset():
    manual = (REPOSITORY_ROOT / "docs/settings.md").read_text(encoding="utf-8")
    for preset in ("gag-timesformer-ucf101", "guef-thumos14", "recognition", "localization"):
        assert all(f"| `{name}` |" in manual for name in tabulate_settings(preset)["Setting"])
    assert all(f"`{name}`" in manual for name in PRESETS)


def test_public_functions_and_classes_have_docstrings():
    undocumented_names = [
        f"{path.relative_to(REPOSITORY_ROOT)}: {node.name}"
        for path in REPOSITORY_ROOT.glob("twoview/**/*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and not (node.name.startswith("_") or ast.get_docstring(node))
    ]
    assert not undocumented_names


def test_model_benchmarks_run_without_video_notebook_or_settings_libraries():
    blocked_modules = ["av", "decord", "cv2", "papermill", "nbdev", "pydantic", "typer", "IPython"]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); import torch"
    program += "; from benchmarks import __main__, models"
    program += "; models.prepare_guef_step('ours', torch.device('cpu'), 16)()"
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, check=True)


def test_documentation_links_resolve():
    for page in [
        REPOSITORY_ROOT / "README.md",
        *REPOSITORY_ROOT.glob("docs/*.md"),
        REPOSITORY_ROOT / "figures/README.md",
    ]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page}: {link}"


def test_wheel_runs_the_demo_outside_the_checkout_without_nbdev_or_decord(tmp_path):
    """`tests/clean_install.sh` runs the same check in a new virtual environment, more slowly."""
    build_command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        REPOSITORY_ROOT,
    ]
    subprocess.run(build_command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        site_directory = tmp_path / "site"
        wheel.extractall(site_directory)
    blocked_modules = ["nbdev", "fastcore", "decord", "transformers", "pytest"]
    (site_directory / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))"
    )
    environment = os.environ | {"PYTHONPATH": str(site_directory), "HF_HUB_OFFLINE": "1"}

    def run_command(*arguments):
        result = subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    assert str(site_directory) in run_command(
        sys.executable, "-c", "import twoview; print(twoview.__file__)"
    )
    assert (site_directory / "twoview/py.typed").exists()
    output = run_command(SCRIPTS_DIRECTORY / "twoview", "demo")
    top1, average_map = (
        float(re.search(rf"{name} ([\d.]+)", output)[1]) for name in ("Top-1", "Average mAP")
    )
    assert top1 > 60
    assert average_map > 80
    assert "generated data" in output
    assert (tmp_path / "demo/predictions/localization/scene_03.vtt").exists()
    run_command(SCRIPTS_DIRECTORY / "twoview", "notebooks", "notebooks")
    assert "Stage 1" in run_command(
        SCRIPTS_DIRECTORY / "papermill", "notebooks/train_localization.ipynb", "out.ipynb"
    )


@pytest.mark.parametrize(
    "path",
    sorted(
        [
            *REPOSITORY_ROOT.glob("nbs/lessons/*.ipynb"),
            *REPOSITORY_ROOT.glob("nbs/experiments/paper_*.ipynb"),
        ]
    ),
    ids=lambda path: path.stem,
)
def test_published_notebook_has_images_and_no_errors_and_is_under_one_megabyte(path):
    cells = nbformat.read(path, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(output["output_type"] != "error" for output in outputs)
    assert path.stat().st_size < 1e6
