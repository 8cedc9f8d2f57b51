"""Write api.md from the docstrings of pmc_smc's public names: `python docs/build_api.py`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import pmc_smc as smc

PAGE = Path(__file__).with_name("api.md")
_TITLES = {
    "variables": "Models",
    "data": "Covariates",
    "model": "Processes",
    "mcmc": "Sampling",
    "online": "Online learning",
    "optimize": "Maximum likelihood",
    "analysis": "Analysis",
    "plots": "Plots",
}
_PREAMBLE = """# API reference

Every name is in `pmc_smc`. `python docs/build_api.py` writes this page from their docstrings.

`model=None` means the model in context. `random_seed` takes an integer or a NumPy generator."""


def page() -> str:
    # The general model comes before the named ones.
    public = sorted((getattr(smc, name) for name in smc.__all__), key=lambda one: one is not smc.StateSpace)
    by_folder: dict[str, list[Callable]] = {folder: [] for folder in _TITLES}
    for one in public:
        by_folder[one.__module__.split(".")[1]].append(one)
    contents = [
        f"- {_TITLES[folder]}: "
        + ", ".join(f"[`{one.__name__}`](#{one.__name__.lower()})" for one in members)
        for folder, members in by_folder.items()
    ]
    blocks = [_PREAMBLE, "\n".join(contents)]
    for folder, members in by_folder.items():
        blocks += [f"## {_TITLES[folder]}", *(block for one in members for block in _entry(one))]
    return "\n\n".join(blocks) + "\n"


def _entry(public: Callable) -> Iterator[str]:
    yield f"### {public.__name__}"
    is_model = inspect.isclass(public) and issubclass(public, smc.StateSpace)
    if not is_model:  # A model forwards its arguments, so only its docstring can name them.
        call = public.__name__ + _signature(public.__init__ if inspect.isclass(public) else public)
        yield f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"
    prose, _, parameters = inspect.cleandoc(public.__doc__).partition("\nParameters\n----------\n")
    yield _as_markdown(prose.strip())
    if parameters:
        yield _table("Parameter", re.findall(r"^(\S.*)\n((?: .*\n?)+)", parameters, re.MULTILINE))
    if inspect.isclass(public) and (members := list(_members(public))):
        yield _table("Member", members)


def _members(owner: type) -> Iterator[tuple[str, str]]:
    """Those with docstrings of their own, which leaves out the hooks that PyMC calls."""
    for name in vars(owner):
        member = getattr(owner, name)
        is_method = inspect.isroutine(member)
        if not name.startswith("_") and (is_method or isinstance(member, property)) and member.__doc__:
            yield name + (_signature(member) if is_method else ""), member.__doc__


def _signature(function: Callable) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    body = [f"| `{name}` | {_as_markdown(' '.join(text.split()))} |" for name, text in rows]
    return "\n".join([f"| {heading} | |", "|---|---|", *body])


def _as_markdown(text: str) -> str:
    """Escapes, outside code, what Markdown would take for a cell's edge, a tag or emphasis."""
    return re.sub(r"(`[^`]*`)|[|<*]", lambda found: found[1] or "\\" + found[0], text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
