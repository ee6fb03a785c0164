"""The notebooks, each in a real kernel and an empty folder."""

import json
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import user

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((Path(__file__).parents[2] / "colab").glob("*.ipynb"))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    folder = tmp_path / "jupyter/kernels/user"
    folder.mkdir(parents=True)
    argv = [user.PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))

    def execute(notebook):
        resources = {"metadata": {"path": tmp_path}}
        client = nbclient.NotebookClient(notebook, kernel_name="user", resources=resources)
        client.execute(env=user.environment())
        return [output for cell in notebook.cells for output in cell.get("outputs", ())]

    return execute


def install_cell(source):
    cell = nbformat.read(NOTEBOOKS[0], 4).cells[1]
    cell.source = cell.source.replace('source = ""', f"source = {source!r}")
    return nbformat.v4.new_notebook(cells=[cell])


@pytest.mark.skipif(not user.WHEEL, reason="needs an environment without tfshards")
def test_the_install_cell_takes_a_wheel_and_no_bare_name(execute, tmp_path):
    with pytest.raises(nbclient.exceptions.CellExecutionError, match="Set source"):
        execute(install_cell("tfshards"))
    execute(install_cell(user.WHEEL))
    script = "import tfshards, tokenizers, transformers; print(tfshards, tokenizers.__version__)"
    found = subprocess.check_output([user.PYTHON, "-c", script], cwd=tmp_path, text=True)
    assert "site-packages/tfshards" in found
    assert found.split()[-1].startswith("0.2")


def test_the_install_cell_is_the_same_everywhere_and_idle_once_installed(execute):
    assert len({nbformat.read(path, 4).cells[1].source for path in NOTEBOOKS}) == 1
    assert execute(install_cell("missing.whl")) == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_pictures_and_progress_bars(path, execute):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    outputs = execute(notebook)
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= kinds
    assert not any("Traceback" in output.get("text", "") for output in outputs)
