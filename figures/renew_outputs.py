"""Execute a notebook with the given parameters, and store the cell outputs in it.

python figures/renew_outputs.py NOTEBOOK [NAME=VALUE ...]
"""

import base64
import io
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill
from PIL import Image

from twoview.cli import parse_settings


def quantize_png(base64_png: str) -> str:
    """Reduce a base64-encoded PNG to 256 colors and about a third of its size.

    This keeps a notebook that shows video frames under one megabyte.
    """
    image = Image.open(io.BytesIO(base64.b64decode(base64_png))).convert("RGB")
    buffer = io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def update_outputs(path: Path, parameters: dict[str, str]) -> None:
    """Execute the notebook at `path` with `parameters`, and replace only its outputs."""
    with tempfile.TemporaryDirectory() as directory:
        executed = papermill.execute_notebook(path, Path(directory) / path.name, parameters)
    outputs = {cell.id: cell.get("outputs") for cell in executed.cells}
    notebook = nbformat.read(path, 4)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Drop stderr, which contains progress messages.
        cell.outputs = [
            cell_output for cell_output in outputs[cell.id] if cell_output.get("name") != "stderr"
        ]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = None
            if "image/png" in output.get("data", {}):
                output.data = {"image/png": quantize_png(output.data["image/png"])}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    update_outputs(Path(sys.argv[1]), parse_settings(sys.argv[2:]))
