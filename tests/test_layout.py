"""Rules of the package's layout that import-linter cannot hold."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import pmc_smc
from pmc_smc.filters.catalogue import FILTERS

PACKAGE = Path(__file__).parents[1] / "pmc_smc"
MOST_FILES = 15
EXACT_ROOMS = ("exact/", "variables/exact/", "filters/beliefs/", "model/structure.py")
EXACTNESS = {
    "exact",
    "exact_only",
    "LinearSystem",
    "FiniteSystem",
    "ExactBelief",
    "GaussianBelief",
    "TableBelief",
}


def modules(*but):
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {name: path.read_text("utf-8") for name, path in paths.items() if not name.startswith(but)}


def branches_on_a_filter(source):
    """The lines whose conditions hold a filter's name, or ask whether a model is exact."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.BoolOp | ast.MatchValue) or hasattr(node, "test"):
            for part in ast.walk(getattr(node, "test", node)):
                is_name = isinstance(part, ast.Constant) and part.value in FILTERS
                if is_name or getattr(part, "attr", getattr(part, "id", None)) in EXACTNESS:
                    lines.add(part.lineno)
    return lines


@pytest.mark.parametrize(
    "source", ['name == "twisted"', "a if derived.exact else b", "if isinstance(s, FiniteSystem): pass"]
)
def test_a_branch_is_seen(source):
    assert branches_on_a_filter(source) == {1}


def test_only_the_beliefs_tell_filters_apart():
    # `derived.py` offers the exact belief, and `spec.py` explains why a user's proposal cannot be used.
    allowed = re.compile(r'\.objection\("(exact|guided)"\)')
    found = [
        f"{name}:{line}"
        for name, source in modules(*EXACT_ROOMS).items()
        for line in branches_on_a_filter(source)
        if not allowed.search(source.splitlines()[line - 1])
    ]
    assert not found


@pytest.mark.parametrize(
    ("private", "owner"),
    [
        (r"numba\.core|\._cache\b", "machine/jit.py"),
        (r"__pyx|from scipy[\w.]*\._", "machine/simd/emit.py"),
        (r"from pymc[\w.]* import .*\b_|from pymc[\w.]*\._", "model/pymc_hooks.py"),
    ],
)
def test_a_library_has_its_private_names_in_one_module(private, owner):
    assert [name for name, source in modules().items() if re.search(private, source)] == [owner]


def test_a_class_name_means_one_thing():
    names = Counter(re.findall(r"^class ([A-Z]\w*)", "\n".join(modules().values()), re.MULTILINE))
    assert not [name for name, count in names.items() if count > 1]


def test_every_public_name_imports():
    assert all(callable(getattr(pmc_smc, name)) for name in pmc_smc.__all__)


def test_no_folder_is_crowded():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    assert not [folder for folder in folders if len(list(folder.glob("*.py"))) > MOST_FILES]
