"""Build the site: the manual, the lessons, and nbdev's reference of every notebook.

python docs/site/build.py
"""

import builtins
import shutil
import subprocess
import sys
from pathlib import Path

from fastcore.nbio import read_nb, write_nb
from nbdev.processors import FilterDefaults

from twoview.core.config import LabelSettings
from twoview.localization.config import GuefConfig
from twoview.reports.summary import Report
from twoview.training.run import Run

REPOSITORY_ROOT = Path(__file__).parents[2]


def convert_to_reference_page(path: Path) -> None:
    """Rewrite the notebook at `path` with signatures in place of source, and examples disabled."""
    notebook = read_nb(path)
    for cell in notebook.cells:
        if cell.cell_type == "code" and not cell.source.startswith("#|"):
            cell.set_source(f"#| eval: false\n{cell.source}")
    FilterDefaults()(notebook)
    write_nb(notebook, path)


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit("quarto is not on PATH. Install it with: conda install -c conda-forge quarto")
    # nbdev evaluates annotations, and notebooks import these for type checking only.
    vars(builtins).update({cls.__name__: cls for cls in (LabelSettings, GuefConfig, Report, Run)})
    # Mirror the repository layout, so that relative links resolve in it and on the site.
    staging_directory = REPOSITORY_ROOT / "_draft"
    shutil.rmtree(staging_directory, ignore_errors=True)
    for directory in ("nbs", "docs", "figures"):
        shutil.copytree(
            REPOSITORY_ROOT / directory,
            staging_directory / directory,
            ignore=shutil.ignore_patterns(".*"),
        )
    for notebook in staging_directory.glob("nbs/**/*.ipynb"):
        convert_to_reference_page(notebook)
    for name in ("README.md", "CHANGELOG.md", "LICENSE", "CITATION.cff", "docs/site/_quarto.yml"):
        shutil.copy(REPOSITORY_ROOT / name, staging_directory)
    shutil.copy(REPOSITORY_ROOT / "README.md", staging_directory / "index.md")
    subprocess.run(["quarto", "render", staging_directory, "--no-execute"], check=True)
    shutil.rmtree(REPOSITORY_ROOT / "_site", ignore_errors=True)
    shutil.move(staging_directory / "_site", REPOSITORY_ROOT)
    shutil.rmtree(staging_directory)
