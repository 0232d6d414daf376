"""`optest.record`: captures each distinct operator call of a running program."""

from __future__ import annotations

import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from optest import backends
from optest.arrays.blocks import sample_elements
from optest.arrays.dtypes import Array, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.backends.protocol import Backend
from optest.case.call_lines import NamedConstant, TensorMetadata
from optest.declaration.validation import require_finite
from optest.errors import DeclarationError
from optest.reporting.output_files import has_content
from optest.reporting.text import escape_invisible
from optest.sweep import recording
from optest.sweep.importing import hook_imports
from optest.sweep.jobs import RECORDING_BUDGET_MB
from optest.sweep.notation import MAX_LINE_LENGTH, UnsupportedValue, format_value

FRAMEWORKS = ("paddle", "torch")
FLOAT_FRACTION = (
    0.9  # of the budget. The remainder is for integers, as indices cannot be generated.
)
FINGERPRINT_SIZE = 32  # sampled elements, by which an equal tensor is looked up
MAX_COMPARED = 4  # stored tensors with the same fingerprint
MAX_CALLS = 100_000  # distinct ones
PARTIAL_SUFFIX = ".partial"  # for the calls of a failed program, if the path has a recording


@contextmanager
def record(path: str | os.PathLike[str], budget_mb: float = RECORDING_BUDGET_MB) -> Iterator[None]:
    """Write the operator calls of the block to `path`, for `optest sweep`.

    The tensors of each distinct call are stored, up to `budget_mb` in all. An existing recording is
    replaced only if the block succeeds and makes a call. If the block raises, its calls are
    written to `path` + ".partial" instead.
    """
    require_finite(budget_mb=budget_mb)
    target, calls = Path(path).absolute(), CallLog(budget_mb * 2**20)
    recording.validate_path(target)  # before the program runs
    try:
        with ExitStack() as stack:

            def start_tracing(name: str) -> None:
                tracer = CallTracer(backends.load(name), calls)
                stack.enter_context(tracer.library.trace_calls(tracer))

            stack.enter_context(hook_imports(FRAMEWORKS, start_tracing))
            yield
    except BaseException as error:
        is_success = isinstance(error, SystemExit) and error.code in (None, 0)
        (_save_after_success if is_success else _save_after_failure)(calls, target)
        raise
    _save_after_success(calls, target)


def _save_after_success(calls: CallLog, path: Path) -> None:
    if not calls.first_calls and _has_recorded_calls(path):
        calls.print_missed()
        raise DeclarationError(f"no operator call was recorded; {path} is unchanged")
    calls.save(path)


def _save_after_failure(calls: CallLog, path: Path) -> None:
    """Save the calls without replacing a recording, and without masking the program's error."""
    if not calls.first_calls:
        _print_message(f"the program failed before any operator call; {path} was not written")
        return
    if _has_recorded_calls(path):
        _print_message(f"the program failed; {path} is unchanged")
        path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        calls.save(path)
    except DeclarationError as error:
        _print_message(str(error))


def _has_recorded_calls(path: Path) -> bool:
    try:
        return has_content(path) and bool(recording.read(path).calls)
    except (DeclarationError, OSError):  # corrupted, or in a newer format
        return True


def _print_message(text: str) -> None:
    print(f"optest: {escape_invisible(text)}", file=sys.stderr)


class CallLog:
    """The calls and tensors that have been captured."""

    def __init__(self, budget: float) -> None:
        self.budget, self.used = budget, 0
        self.first_calls: dict[str, recording.RecordedCall] = {}
        self.counts: Counter[str] = Counter()
        self.tensors: dict[str, Array] = {}
        self.missed: Counter[str] = Counter()
        self._keys_by_fingerprint: dict[Hashable, list[str]] = {}
        self.lock = threading.Lock()

    def store_tensor(self, data: Array, excluded_keys: Collection[str | None]) -> str | None:
        """Return the key of a copy of `data`, not in `excluded_keys`; None if over the budget.

        A tensor that several calls read is stored once.
        """
        candidates = self._keys_by_fingerprint.setdefault(
            (data.shape, data.dtype, sample_elements(data, FINGERPRINT_SIZE).tobytes()), []
        )
        for key in candidates[-MAX_COMPARED:]:
            if key not in excluded_keys and is_bitwise_equal(self.tensors[key], data):
                return key
        if self.used + data.nbytes > self.budget * (
            FLOAT_FRACTION if is_inexact(data.dtype) else 1
        ):
            self.missed["the values of a tensor, which were over the budget"] += 1
            return None
        candidates.append(key := str(len(self.tensors)))
        self.tensors[key] = data if data.flags.owndata else data.copy()  # the call may change it
        self.used += data.nbytes
        return key

    def save(self, path: Path) -> None:
        calls = [call._replace(calls=self.counts[line]) for line, call in self.first_calls.items()]
        content = recording.Recording(calls, dict(self.missed), uuid.uuid4().hex[:12])
        recording.write(path, content, self.tensors)
        total = sum(call.calls for call in calls)
        _print_message(f"recorded {len(calls)} distinct calls of {total} in {path}")
        self.print_missed()

    def print_missed(self) -> None:
        for description, count in self.missed.most_common():
            _print_message(f"not captured, {count} time(s): {description}")


class CallTracer:
    """Adds one framework's calls to a `CallLog`."""

    def __init__(self, backend: Backend, calls: CallLog) -> None:
        library = backend.library()
        assert library
        self.backend, self.library = backend, library
        self.calls, self.missed = calls, calls.missed
        self._paths: dict[int, str] = {}  # of the modules of the model that ran last

    def __call__(
        self, api: str, args: Sequence[Any], keywords: Mapping[str, Any], with_floats: bool = True
    ) -> None:
        tensors: list[Any] = []
        write = partial(format_value, describe=partial(self._describe_argument, tensors))
        try:
            parts = [*map(write, args), *(f"{k}={write(v)}" for k, v in keywords.items())]
        except UnsupportedValue as kind:
            self.missed[f"{api}, which was passed a {kind} that a line cannot describe"] += 1
            return
        line = f"{api}({', '.join(parts)})"
        with self.calls.lock:
            if line not in self.calls.first_calls and not self._add_call(
                api, line, tensors, with_floats
            ):
                return
            self.calls.counts[line] += 1

    def _describe_argument(
        self, tensors: list[Any], value: Any
    ) -> TensorMetadata | NamedConstant | None:
        if isinstance(description := self.library.describe_value(value), TensorMetadata):
            tensors.append(value)
        return description

    def _add_call(self, api: str, line: str, tensors: Sequence[Any], with_floats: bool) -> bool:
        if len(self.calls.first_calls) >= MAX_CALLS or len(line) > MAX_LINE_LENGTH:
            self.missed[f"{api}, beyond {MAX_CALLS} distinct calls or in too long a line"] += 1
            return False
        keys: dict[int, str | None] = {}  # equal tensors that do not alias get distinct keys
        for value in tensors:
            should_store = id(value) not in keys and (with_floats or not value.is_floating_point())
            if should_store and (tensor := self.backend.as_input("", "", value)):
                keys[id(value)] = self.calls.store_tensor(tensor.data, keys.values())
        tensor_keys = [keys.get(id(value)) for value in tensors]
        self.calls.first_calls[line] = recording.RecordedCall(
            line, tensor_keys, 0, *self._find_call_site()
        )
        return True

    def _find_call_site(self) -> tuple[str, str]:
        """Find the module that is running, by its path in the model, and the calling line."""
        modules, caller, hidden = [], "", (self.backend.name, "optest")
        frame: FrameType | None = sys._getframe()
        while frame:
            code = frame.f_code
            if not caller and str(frame.f_globals.get("__name__")).partition(".")[0] not in hidden:
                caller = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_name == "forward" and code.co_argcount:
                owner = frame.f_locals.get(code.co_varnames[0])
                if isinstance(owner, self.backend.module_type):
                    modules.append(owner)
            frame = frame.f_back
        if not modules:
            return "", caller
        if id(modules[0]) not in self._paths:
            self._paths = {
                id(each): name for name, each in self.backend.list_submodules(modules[-1])
            }
        return (
            f"{self._paths.get(id(modules[0]), '')} ({type(modules[0]).__name__})".lstrip(),
            caller,
        )
