"""One JSON file a measurement, so that a partial run replaces only its own rows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Store:
    folder: Path

    def save(self, name: str, record: dict) -> None:
        path = self._path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(record, indent=1))
        unfinished.replace(path)

    def load(self, names: Iterable[str]) -> dict[str, dict]:
        return {name: json.loads(path.read_text()) for name in names if (path := self._path(name)).exists()}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"
