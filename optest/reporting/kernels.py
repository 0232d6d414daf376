"""The kernels that each place has registered, which a sweep stores beside its results."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from optest.reporting.store import ResultsError

FILE_NAME = "kernels.json"
Registry = dict[str, dict[str, Sequence[str]]]  # by back end, and then by place


def save_registry(directory: Path, kernels: Mapping[str, Mapping[str, Sequence[str]]]) -> None:
    registry = read_registry([directory])
    for backend, places in kernels.items():
        registry.setdefault(backend, {}).update(places)
    temporary_path = directory / f"{FILE_NAME}.{os.getpid()}.part"  # shards may share the directory
    temporary_path.write_text(json.dumps(registry), "utf-8")
    temporary_path.replace(directory / FILE_NAME)


def read_registry(directories: Iterable[Path]) -> Registry:
    registry: Registry = {}
    for path in (
        path
        for directory in directories
        if directory.is_dir()
        for path in directory.rglob(FILE_NAME)
    ):
        try:
            for backend, places in json.loads(path.read_text("utf-8-sig")).items():
                by_place = {place: [*map(str, names)] for place, names in places.items()}
                registry.setdefault(backend, {}).update(by_place)
        except (ValueError, TypeError, AttributeError):
            raise ResultsError(f"{path}: not a list of kernels that optest wrote") from None
    return registry
