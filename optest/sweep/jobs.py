"""The settings of a sweep, and the job of one line."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

FRAMEWORKS = ("paddle", "torch", "jax")
STABILITY, GRAD = DEFAULT_CHECKS = ("check_output_stability", "check_grad")
EDGES, TRANSFORMS, TIMING = "check_edge_cases", "check_transforms", "timeit"
MAX_ELEMENTS = 1 << 24  # in a line's inputs. Checking their gradient then takes about 2 GB.
RECORDING_BUDGET_MB = 512  # for the tensors of a recording


class Settings(NamedTuple):
    """The options that a worker needs."""

    checks: Sequence[str] = DEFAULT_CHECKS
    places: Sequence[str] = ()  # by default, the CPU and each kind of accelerator
    modules: Sequence[str] = ()  # the user's own, whose functions a line may name
    backend: str = ""  # of those functions
    packages: Sequence[str] = ()  # that the lines name
    workers: int = 0  # by default, one for each core or device
    timeout: float = 60.0  # seconds, for each run
    memory_gb: float = 0.0  # for each worker; by default, its share of the machine's


class Job(NamedTuple):
    """One line to check. The queue stores it as JSON."""

    text: str
    source: str  # its file, and its number there
    recording: str = ""  # the path of the file that has its tensors
    tensors: Sequence[str | None] = ()
    metadata: dict[str, object] | None = None  # of a recorded call
    error: str = ""  # why the reader refused the line; `text` is then truncated

    def compute_key(self, settings: Settings) -> str:
        """Identify the line and its checks. It is stored, and compared across releases."""
        identity = (self.text, self.metadata, settings.checks, settings.places, settings.backend)
        return hashlib.blake2b(json.dumps(identity).encode(), digest_size=8).hexdigest()

    def is_in_shard(self, index: int, count: int) -> bool:
        """Hash the text, so that neither order nor duplicates move a line to another shard."""
        return zlib.crc32(self.text.encode(errors="replace")) % count == index - 1
