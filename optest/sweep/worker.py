"""The functions that a sweep calls in each of its workers."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from optest import backends
from optest.backends.protocol import Backend
from optest.case.case import Call, Callee, Case
from optest.case.tensor import Tensor
from optest.case.tree import Leaf
from optest.errors import DeclarationError
from optest.execution.environment import describe_environment
from optest.execution.failures.sweep import SweepReason
from optest.execution.monitor import can_run
from optest.execution.records import Record
from optest.execution.results import Status
from optest.isolation.job import retire_worker
from optest.isolation.user_state import ProcessState
from optest.isolation.worker_process import remove_crash_handlers, worker_state
from optest.outcomes import Unverified
from optest.reporting.schema import Row
from optest.reporting.store import make_row
from optest.sweep.checking import LineCheck
from optest.sweep.fingerprint import describe_loaded_code
from optest.sweep.jobs import FRAMEWORKS, Job, Settings
from optest.sweep.line_records import describe_error, make_line_record
from optest.sweep.targets import infer_backend


def has_started_devices() -> bool:
    """Return whether the frameworks that the fork server imported have started a device there."""
    return any(backend.import_starts_devices for backend in backends.list_imported_backends())


def set_up_worker(
    settings: Settings, index: int, environment: Mapping[str, str], directory: str, path: list[str]
) -> None:
    ProcessState(environment, directory, path).apply()
    try:
        worker_state["sweep"] = SweepWorker(settings, index)
    except DeclarationError:
        raise
    except Exception as error:  # as from importing the user's module
        raise DeclarationError(f"{type(error).__name__}: {error}") from None
    remove_crash_handlers()


def describe_worker() -> dict[str, Any]:
    worker: SweepWorker = worker_state["sweep"]
    return worker.describe()


def check_line(job: Job) -> tuple[list[Row], dict[str, Any]]:
    worker: SweepWorker = worker_state["sweep"]
    return worker.check_line(job)


class SweepWorker:
    def __init__(self, settings: Settings, index: int) -> None:
        sys.path.insert(0, os.getcwd())
        for module in settings.modules:
            import_module(module)
        names = {*settings.packages} & {*FRAMEWORKS}
        named = [m for m in settings.modules if m.partition(".")[0] in settings.packages]
        names |= {infer_backend(module, settings) for module in named}
        self.settings, self.backends = settings, {}
        for name in sorted(names):
            with suppress(
                DeclarationError
            ):  # it is not installed, which each of its lines will report
                self.backends[name] = backends.load(name)
        self.places = {
            n: _assign_places(b, settings.places, index) for n, b in self.backends.items()
        }

    def describe(self) -> dict[str, Any]:
        libraries = {name: backend.library() for name, backend in self.backends.items()}
        return {
            "devices": max(map(self._count_devices, self.backends), default=0),
            "environments": {name: describe_environment(name) for name in self.backends},
            "kernels": {
                name: {p: sorted(library.list_registered_kernels(p)) for p in self.places[name]}
                for name, library in libraries.items()
                if library
            },
            "code": describe_loaded_code(self.settings.modules),
        }

    def _count_devices(self, name: str) -> int:
        backend = self.backends[name]
        devices = [p for p in self.places[name] if backend.get_base_place(p) != "cpu"]
        return max(
            (max(1, len(_list_equivalent_devices(backend, place))) for place in devices), default=0
        )

    def check_line(self, job: Job) -> tuple[list[Row], dict[str, Any]]:
        """Return the rows of a line, and its metadata."""
        records: list[Record] = []
        check = LineCheck(job, self.settings, self.places)
        try:
            for record in check.run_checks():
                records.append(record)
        except Exception as error:  # optest's own, which must not affect the other lines
            records.append(make_line_record(job.text, Status.ERROR, describe_error(error)))
        if not records:
            failure = Unverified(SweepReason.NO_CHECK_APPLIES)
            records = [make_line_record(job.text, Status.SKIP, failure)]
        records[-1].skips += check.skips
        if (
            any(each.status is not Status.PASS for each in records)
            and not self._are_devices_usable()
        ):
            retire_worker()
        return [*map(self._make_row, records)], check.metadata

    def _make_row(self, record: Record) -> dict[str, Any]:
        """Name a device as the user did, so that a row does not depend on which worker ran."""
        row = make_row(record)
        for place in self.places.get(record.backend, ()):
            if ":" in place and not any(":" in named for named in self.settings.places):
                row = json.loads(
                    json.dumps(row, default=str).replace(place, place.partition(":")[0])
                )
        return row

    def _are_devices_usable(self) -> bool:
        """Return whether each device accepts a tensor, which it does not after a sticky error."""
        call = Call((("x", Leaf("x")),))
        for name, places in self.places.items():
            callee = Callee(lambda x: x, "function", name, call)
            inputs = (Tensor("x", "x", np.ones(1, np.float32)),)
            case = Case(backend=name, callee=callee, call=call, inputs=inputs)
            for place in set(places) - {"cpu"}:
                if not can_run(self.backends[name].kernel(case, place, "eager"), inputs):
                    return False
        return True


def _assign_places(backend: Backend, requested: Sequence[str], index: int) -> list[str]:
    """List a worker's places. Each worker takes a different device of the same type."""
    named = [*map(backend.normalize_place, requested)] or backend.get_default_places(Case())
    for place in named:
        if not backend.make_usable(place):
            present = ", ".join(backend.places())
            raise DeclarationError(f"place {place!r} is not present; {backend.name} has {present}")
    candidates = [_list_equivalent_devices(backend, place) or [place] for place in named]
    return [each[index % len(each)] for each in candidates]


def _list_equivalent_devices(backend: Backend, place: str) -> list[str]:
    """List the devices of the type `place`, if it has no device index."""
    is_device_type = place != "cpu" and ":" not in place
    return [each for each in backend.places() if is_device_type and each.partition(":")[0] == place]
