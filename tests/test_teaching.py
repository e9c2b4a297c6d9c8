"""The notebooks, the page on constraints and the API reference."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import torchksos as ks

ROOT = Path(__file__).parents[1]


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_pictures(path):
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs(notebook))
    NotebookClient(notebook, timeout=600).execute()
    assert pictures(notebook) == stored > 0


def test_the_page_on_constraints_names_every_constraint():
    page = (ROOT / "docs/constraints.md").read_text(encoding="utf-8")
    for name, value in vars(ks).items():
        if isinstance(value, type) and ks.Constraint in value.__mro__[1:]:
            assert f"`{name}" in page


def test_every_public_name_is_exported_to_the_api_reference():
    """mkdocstrings documents the names in `__all__`."""
    names = {name for name, value in vars(ks).items() if callable(value) and name[0] != "_"}
    assert names <= set(ks.__all__)
    assert all(getattr(ks, name).__doc__ for name in names)
