"""Notices a GPU that the installed build of a framework cannot use."""

from __future__ import annotations

import os
import re
import shutil
from functools import cache

from optest.backends.protocol import Backend

QUERY = ("--query-gpu=name,compute_cap", "--format=csv,noheader")
QUERY_SECONDS = 20
HIDES_ALL = ("", "-1")  # values of CUDA_VISIBLE_DEVICES


@cache
def _query_first_gpu() -> tuple[str, float] | None:
    """Query NVIDIA's driver, which knows of a GPU whatever the frameworks do."""
    program = shutil.which("nvidia-smi")
    if not program or os.environ.get("CUDA_VISIBLE_DEVICES") in HIDES_ALL:
        return None
    import subprocess

    try:
        process = subprocess.run(
            [program, *QUERY], capture_output=True, text=True, timeout=QUERY_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(r"(.+), (\d+\.\d)", process.stdout)
    return (match[1], float(match[2])) if match else None


def diagnose_unusable_gpu(backend: Backend) -> str:
    """Describe that a GPU is present which the back end cannot use, or return ""."""
    if not (gpu := _query_first_gpu()) or not (advice := backend.diagnose_gpu(gpu[1])):
        return ""
    return (
        f"a GPU is present ({gpu[0]}), but {backend.name} {backend.version()} cannot use it: "
        f"{advice}. See docs/devices.md for what to install"
    )
