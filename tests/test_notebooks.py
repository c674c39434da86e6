import re

import nbformat
import numpy as np
import pytest
from matplotlib import pyplot

import samples

NOTEBOOK_PATHS = sorted((samples.ROOT / "notebooks").glob("*.ipynb"))
MAX_NOTEBOOK_BYTE_COUNT = 300_000
TOY_SETTINGS = samples.TOY_LABELLER_SETTINGS | {"architecture": "labeller"}
# Values for the cell that is tagged "parameters".
OVERRIDES = {
    "1_quick_start": {"SETTINGS": TOY_SETTINGS},
    "2_two_discriminators": {
        "TOY_STEPS": 2,
        "NOISE_STEPS": 2,
        "TRANSLATION_STEPS": 2,
        "LABELLER": lambda source, target: np.eye(10)[np.arange(len(target)) % 10],
    },
    "3_your_own_networks": {"STEPS": 2},
    "4_export_and_serving": {"SETTINGS": TOY_SETTINGS},
    "5_photographs": {"IMAGES_PER_CLASS": 12, "TRANSLATION_STEPS": 2, "SETTINGS": TOY_SETTINGS},
}


def read_code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_a_notebook_runs_alone(path, few_digits, tmp_path, monkeypatch):
    """The cells run in this process, since a kernel would import TensorFlow again."""
    monkeypatch.chdir(tmp_path)
    namespace, overrides = {"display": repr}, OVERRIDES[path.stem]
    for cell in read_code_cells(path):
        exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", ()):
            assert overrides.keys() <= namespace.keys()
            namespace |= overrides
    pyplot.close("all")


@pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_small_outputs_and_no_absolute_path(path):
    cells = read_code_cells(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "Run `make notebooks`."
    outputs = [output for cell in cells for output in cell.outputs]
    assert any(media_type.startswith("image/") for output in outputs for media_type in output.get("data", ()))
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert not re.findall(r"(?<![\w/])/\w+/\S*", "\n".join(texts))
    assert path.stat().st_size < MAX_NOTEBOOK_BYTE_COUNT
