"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("name", [name for name in PAGES if code_of(name)])
def test_code_runs(name, tmp_path):
    (tmp_path / "page.py").write_text(code_of(name), "utf-8")
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", PAGES[name].read_text("utf-8"))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_example_of_the_core_runs():
    result = subprocess.run([sys.executable, ROOT / "examples/core.py"], capture_output=True, text=True)
    assert result.returncode == 0 and "native: the loss falls" in result.stdout, result.stderr
