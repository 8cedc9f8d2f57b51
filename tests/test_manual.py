"""Every example and every Python block of the manual runs, and the API page matches the docstrings."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytensor
import pytest

from docs import build_api
from tests.building import INTERPRETED

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_of(text):
    """A page's Python blocks, each on its own lines, so that a traceback points into the page."""
    code = ""
    for block in BLOCK.finditer(text):
        if not block[1]:
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


EXAMPLES = sorted(ROOT.glob("examples/*.py"))
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_of(page.read_text("utf-8"))
]


@pytest.fixture
def scratch_session(tmp_path, monkeypatch):
    """PyMC's own graphs are interpreted, to save seconds of compiling each. The filters compile as usual."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    with pytensor.config.change_flags(mode=INTERPRETED):
        yield
    plt.close("all")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_example_runs(example, scratch_session, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--quick"])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page_runs(page, scratch_session):
    exec(compile(code_of(page.read_text("utf-8")), page, "exec"), {"__name__": "__main__"})


def test_only_unmarked_python_blocks_are_run():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n```python\nd\n```\n"
    assert code_of(text) == "\na\n" + "\n" * 9 + "d\n"


def test_api_page_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.page(), "Run python docs/build_api.py."
