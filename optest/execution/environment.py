"""The machine and the library versions that are stored with a record."""

from __future__ import annotations

import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from optest import backends
from optest.version import VERSION


@cache
def describe_machine() -> dict[str, Any]:
    return {
        "cpu": _read_cpu_model(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "numpy": np.__version__,
        "optest": VERSION,
    }


@cache
def describe_environment(backend_name: str) -> dict[str, Any]:
    from threadpoolctl import threadpool_info

    backend = backends.load(backend_name)
    return {
        **describe_machine(),
        "framework": f"{backend.name} {backend.version()}",
        "devices": sorted(set(filter(None, backend.places().values()))),
        "threads": {pool["prefix"]: pool["num_threads"] for pool in threadpool_info()},
    }


def _read_cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.processor()
