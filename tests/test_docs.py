"""The code of the README and of the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize(
    "path", sorted(p for p in PAGES if "```python" in PAGES[p]), ids=lambda p: p.stem
)
def test_the_code_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[path], re.S)), {"__name__": "page"})


def test_links_lead_to_files():
    for path, page in PAGES.items():
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
