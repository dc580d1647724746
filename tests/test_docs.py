"""Runs the Python in the README and the manual, and the notebooks."""

import os
import re
import sys

import jax
import nbclient
import nbformat
import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.once


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order, and check themselves with `assert`."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(blocks(page)), str(page), "exec"), {"__name__": __name__})


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.notebooks
@pytest.mark.parametrize(
    "file", sorted((ROOT / "colabs").glob("*.ipynb")), ids=lambda file: file.stem
)
def test_notebook(file, tmp_path, monkeypatch):
    notebook = nbformat.read(file, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs), (
        "Save it with its plots."
    )
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    # Sockets in the file system keep the kernel off the network.
    client = nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    )
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    client.execute(cleanup_kc=True)
