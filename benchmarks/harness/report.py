"""Rewrite the marked blocks of performance.md. Text outside the markers is kept."""

import re
from pathlib import Path
from types import ModuleType

from benchmarks.harness.markdown import paragraphs
from benchmarks.harness.measurement import Results

_NEW_PAGE = """# Performance

`python -m benchmarks --jobs 2` measures every figure below and rewrites this page. Each measurement has
its own process, pinned to one core unless it says otherwise, in float64. Absolute figures move from run
to run; the ratios move less.
"""


def write(sections: dict[str, ModuleType], records: dict[str, dict], folder: Path) -> Path:
    """Write the page, and the plot of any section that has a `plot(results, folder)`.

    A section's `headline(results)` goes into the README above `folder`, where that has a marked block for it.
    """
    results: Results = {section: {} for section in sections}
    for full_name, record in records.items():
        section, name = full_name.split("/", 1)
        if record["status"] == "done":
            results[section][name] = record["result"]

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "performance.md"
    page = path.read_text(encoding="utf-8") if path.exists() else _NEW_PAGE
    for name, section in sections.items():
        own = {key: record for key, record in records.items() if key.startswith(f"{name}/")}
        # A fresh clone has no stored results, and its partial run must not erase the other sections.
        if not own:
            continue
        body = paragraphs(section.render(results), _gaps(own), _setting(list(own.values())))
        page = _with_block(page, name, section.TITLE, body)
        if hasattr(section, "plot"):
            section.plot(results, folder)
        if hasattr(section, "headline") and (readme := folder.parent / "README.md").exists():
            text = _with_block(
                readme.read_text(encoding="utf-8"), name, section.TITLE, section.headline(results)
            )
            readme.write_text(text, encoding="utf-8")
    path.write_text(page, encoding="utf-8")
    return path


def _with_block(page: str, name: str, title: str, body: str) -> str:
    opening, closing = f"<!-- benchmarks:{name} -->", f"<!-- /benchmarks:{name} -->"
    block = paragraphs(opening, body, closing)
    if opening not in page:
        return paragraphs(page, f"## {title}", block) + "\n"
    return re.sub(f"{opening}.*?{closing}", lambda _: block, page, flags=re.DOTALL)


def _gaps(records: dict[str, dict]) -> str:
    return "\n".join(
        f"- `{name}` was skipped: {record['reason']}."
        if record["status"] == "skipped"
        else f"- `{name}` failed."
        for name, record in records.items()
        if record["status"] != "done"
    )


def _setting(records: list[dict]) -> str:
    hardware = dict.fromkeys(record["hardware"] for record in records)
    versions = dict.fromkeys(
        f"{package} {version}"
        for record in records
        # A peer outside the project's environment reports its own version.
        for package, version in (record["versions"] | record.get("result", {}).get("versions", {})).items()
    )
    return f"<sub>{'; '.join(hardware)}. {', '.join(versions)}.</sub>"
