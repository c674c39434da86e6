"""Execute the notebooks that are named on the command line, and store them with compact outputs."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

# In a notebook TensorFlow's Python logger writes to stdout.
KERNEL_ARGUMENTS = ["--IPKernelApp.code_to_run=import logging; logging.disable(logging.WARNING)"]


def execute_notebook(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as working_directory:
        nbclient.execute(
            notebook,
            cwd=working_directory,
            record_timing=False,
            coalesce_streams=True,
            extra_arguments=KERNEL_ARGUMENTS,
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # stderr holds progress lines and TensorFlow's logs.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            for output in cell.outputs:
                _drop_large_representations(output.get("data", {}))
    nbformat.write(notebook, path)


def _drop_large_representations(data: dict[str, str]) -> None:
    """Drop a run's report page, which holds absolute paths too, and the larger of an image's two encodings."""
    data.pop("text/html", None)
    if "image/png" in data and "image/jpeg" in data:
        del data[max("image/png", "image/jpeg", key=lambda media_type: len(data[media_type]))]


if __name__ == "__main__":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    for argument in sys.argv[1:]:
        execute_notebook(Path(argument))
