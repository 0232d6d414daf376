"""All that a check knows about a framework."""

from __future__ import annotations

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from optest.arrays.dtypes import EPS32, Array, DType, Precision, get_lowest_precision, get_precision
from optest.arrays.values import AnyArray, to_numpy
from optest.backends.bands import AllocationGuard
from optest.backends.casts import CastTrace
from optest.backends.common import override_setting
from optest.backends.library import Library
from optest.backends.naming import Form
from optest.backends.poison import poison_malloc
from optest.backends.rounding import Simulator
from optest.case.case import Case, Tangent
from optest.case.route import Route
from optest.case.tensor import Lod, Tensor
from optest.comparison import Rounding, Trace
from optest.errors import DeclarationError, Refusal, Unavailable, wrap_user_error


class Inferred(NamedTuple):
    """What a static graph promised about an output before it ran."""

    shape: tuple[int | None, ...]
    dtype: DType


class Result(NamedTuple):
    """A copy of an output, on its device or on the host. A sparse one is densified."""

    values: AnyArray
    lod: Lod | None = None  # None where the mode carries none
    format: str = "dense"
    inferred: Inferred | None = None
    differentiable: bool = True  # False if the framework marks it as having no gradient

    @property
    def data(self) -> Array:
        """The values on the host, which may need a download."""
        return to_numpy(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def ndim(self) -> int:
        return self.values.ndim


Results = dict[str, Result]
Gradients = Mapping[str, "Array | None"]


class Step(NamedTuple):
    """A forward or a backward, in two parts, so that timers can loop over the first alone."""

    call: Callable[[], Any]  # the user's code and nothing else, on tensors already in place
    read: Callable[[Any], Any]  # fetches what `call` returned


class Finding(NamedTuple):
    """What became of examining one thing that a framework is told about an operator."""

    subject: str
    fault: str = ""
    skip_reason: str = ""  # if it could not be examined

    @property
    def is_checked(self) -> bool:
        return not self.skip_reason


class Binding(ABC):
    """A kernel with its inputs in place."""

    reusable = True  # whether a step may run twice
    form: Form | None = None  # of what the last forward returned
    non_numeric_results: Sequence[str] = ()  # the results of the last forward that hold no numbers
    output_grad_layout = ""  # of those that the next backward gets, from `layouts`; else contiguous

    @abstractmethod
    def forward(self) -> Step:
        """Prepare the forward, which reads as `Results`."""

    @abstractmethod
    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        """Prepare the backward of the forward that has been read. It reads as `Gradients`."""

    @abstractmethod
    def inputs(self) -> dict[str, Array]:
        """Return the inputs as they are now, where the kernel could have changed them."""

    def get_input_values(self) -> Mapping[str, AnyArray]:
        """Like `inputs`, without a download."""
        return self.inputs()

    def expect_backward(self, output_grads: Mapping[str, Array]) -> None:  # noqa: B027
        """Announce a backward before `forward`, so that a static mode builds only one program."""

    def get_grad_outputs(self) -> Mapping[str, AnyArray]:
        """Return the output gradients as the last backward with `watch` set has left them."""
        return {}

    def find_overruns(self) -> dict[str, str]:
        """Name the inputs beside which memory has been written, each with on which side."""
        return {}

    def has_undeclared_parameters(self) -> bool:
        """Return whether the forward used a tensor that requires a gradient and is no input."""
        return False


class Kernel(ABC):
    """An operator prepared for one place and mode. Built once, bound and run many times."""

    backward_includes_forward = False
    may_lack_backward = False  # whether the framework registers backward kernels apart
    writes_every_output = False  # else a mode may keep some of the operator's outputs to itself
    lays_out_output_grads = False  # whether a program could hand its backward a strided gradient
    is_poisoning = False  # whether the user's code is now called with fresh memory `poisoned`
    allocation_guard: AllocationGuard | None = None  # the active one
    simulator_type: type[Simulator] | None = None  # if it can simulate rounding
    simulator: Simulator | None = None  # the active one
    autocast_precision: Precision | None = None  # the lowest that its runs have had
    cast_trace: CastTrace | None = None  # the active one
    has_plain_run = False  # whether it has run without its case's `cast_override`
    user_call_depth = 0  # of all kernels; at 0, a framework's operators are optest's own

    def __init__(self, case: Case, place: str, mode: str) -> None:
        self.case, self.place, self.mode = case, place, mode

    def __str__(self) -> str:
        return str(self.route)

    @property
    def route(self) -> Route:
        return Route(self.place, self.mode)

    @property
    def compute_precision(self) -> Precision | None:
        """The lowest that is declared, or that autocast has selected in a run so far."""
        return get_lowest_precision(self.case.compute_precision, self.autocast_precision)

    @property
    def is_overriding_casts(self) -> bool:
        return self.cast_trace is not None and self.cast_trace.is_applied

    @property
    def is_host(self) -> bool:
        """Whether it runs on the CPU, in the process's own memory."""
        return self.place == "cpu"

    @property
    def is_asynchronous(self) -> bool:
        """Whether a call may return before its work is done."""
        return not self.is_host

    @property
    def defers_work(self) -> bool:
        """Whether a result that nobody waits for is never computed."""
        return False

    @abstractmethod
    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        """Copy `inputs` to the place. Those named in `wrt` require a gradient."""

    def compute_values(self, inputs: Sequence[Tensor]) -> dict[str, Array]:
        """Compute the outputs' values and no more. Finite differences ask many times."""
        results = self.run_step(self.bind(inputs).forward())
        return {name: result.data for name, result in results.items()}

    def run_step(self, step: Step) -> Any:
        """Run a step and fetch its result."""
        return step.read(self.call_user(step.call))

    def call_user[T](self, call: Callable[[], T]) -> T:
        """Call into the user's code, and turn what it raises into `Unavailable` or `Refusal`.

        Nowhere else may an exception that is not optest's own come to mean "does not apply".
        """
        Kernel.user_call_depth += 1
        try:
            if self.simulator:
                return self.simulator.run(call)
            if guard := self.allocation_guard:
                with guard.trace_allocations():
                    return call()
            if not self.is_poisoning:
                return call()
            with self.poison_fresh_memory():
                return call()
        except (Refusal, Unavailable, DeclarationError):
            raise
        except Exception as error:
            raise self.classify_error(error) or wrap_user_error(self.case.label, error) from error
        finally:
            Kernel.user_call_depth -= 1

    @contextmanager
    def simulate_rounding(self, rounding: Rounding, trace: Trace) -> Iterator[None]:
        """Add `rounding` to each operation of the user's code, and record them in `trace`."""
        assert self.simulator_type
        trace.has_derivative_rule |= isinstance(self.case.transform, Tangent)
        self.simulator = self.simulator_type(rounding, trace)
        try:
            yield
        finally:
            self.simulator = None

    def poison_fresh_memory(self) -> AbstractContextManager[Any]:
        """Make the memory that the operator allocates hold NaN, as far as the framework allows."""
        return poison_malloc() if self.is_host else nullcontext()

    def make_allocation_guard(self) -> AllocationGuard | None:
        """Return None if the framework cannot guard what the operator allocates."""
        return None

    def check_abstract_results(self, is_thorough: bool) -> Iterable[Finding]:
        """Compare the shapes and dtypes that are inferred without values to the real ones."""
        return [Finding("abstract results", skip_reason=f"{self} infers none")]

    def classify_error(self, error: Exception) -> Unavailable | None:
        """Recognise the framework's ways of saying that this route cannot run the operator."""
        return None

    def is_layout_error(self, error: BaseException | None) -> bool:
        """Recognise the framework's refusal to view a tensor that is not contiguous."""
        return False

    def activate(self) -> AbstractContextManager[Any]:
        """Make this place and mode the framework's current ones. It surrounds every use."""
        return nullcontext()

    def record_autocast(self, precision: Precision) -> None:
        """Lower `compute_precision`, unless the inputs are float64, which autocast never casts."""
        floats = [get_precision(t.dtype) for t in self.case.inputs if t.is_inexact]
        if not floats or any(each.eps >= EPS32 for each in floats):
            self.autocast_precision = get_lowest_precision(self.autocast_precision, precision)

    def trace_casts(self, trace: CastTrace) -> AbstractContextManager[Any]:
        """Detect or replace the casts of the user's code, if the back end `overrides_casts`."""
        return override_setting(partial(setattr, self, "cast_trace"), trace, None)

    def reseed(self) -> None:  # noqa: B027
        """Reset the framework's generators to the case's seed, as happens before each forward."""

    def has_random_key_argument(self) -> bool:
        """Return whether the operator draws random numbers from a key, which no seed changes."""
        return False

    def require_work_on_place(self, with_backward: bool = False) -> None:  # noqa: B027
        """Raise `Fallback` if the declared inputs go elsewhere, and the results come back."""

    def wait(self, result: Any) -> None:  # noqa: B027
        """Block until the queued work that gives `result` is done."""

    def start_device_clock(self) -> Callable[[], float] | None:
        """Start the device's own clock, if it has one. The result stops it, in seconds."""
        return None

    def cache_flusher(self) -> Callable[[], Any] | None:
        """Build a call that queues a write over all of a device's cache, and return its result."""
        return None


class Backend(ABC):
    """A framework: its places, its modes, its global state, and the objects that users declare."""

    name: str
    modes: tuple[str, ...] = ("eager",)
    float64_rtol = 0.0  # the least error to allow in float64, if the framework is not exact in it
    survives_fork = True  # whether a fork of this process can run the framework on the CPU
    import_starts_devices = False  # so that no process that has imported it may be forked
    # What the framework imports at its first backward and transform, and each worker would again.
    backward_modules: Sequence[str] = ()
    transform_modules: Sequence[str] = ()
    has_autodiff = True  # else gradients come from the case's `backward`
    overrides_casts = False  # whether its kernels apply a `CastOverride`
    has_transforms = False  # forward mode and vmap
    checks_dtypes = True  # else a kernel may misread float64, so `reference` is preferred
    tensor_type: type | tuple[type, ...] = ()  # which users may declare in place of arrays
    module_type: type | tuple[type, ...] = ()  # of callables that hold parameters

    @abstractmethod
    def kernel(self, case: Case, place: str, mode: str) -> Kernel:
        """Prepare the case for a place and mode, or raise `Unavailable`."""

    @abstractmethod
    def version(self) -> str: ...

    def library(self) -> Library | None:
        """Return its operators by name, if files of calls may name them."""
        return None

    def resolve(self, case: Case) -> Case:
        """Validate the case and complete it with what the framework knows."""
        if case.op_type:
            raise DeclarationError(f"op_type names a Paddle operator; {self.name} needs python_api")
        return case

    def can_differentiate(self, case: Case) -> bool:
        return self.has_autodiff or case.backward is not None

    def is_built_in(self, case: Case) -> bool:
        """Return whether the operator is the framework's own, which refuses what it cannot take."""
        function = case.function
        is_plain = inspect.isfunction(function) or inspect.isbuiltin(function)
        module, name = (str(getattr(function, fact, "")) for fact in ("__module__", "__name__"))
        is_exported = getattr(sys.modules.get(module), name, None) is function  # as a ufunc is
        return (is_plain or is_exported) and module.partition(".")[0] == self.name

    def is_compiled(self, case: Case) -> bool:
        """Return whether the user has compiled the operator, so that each new shape is costly.

        A compiled function that the operator calls may be detected only after a run.
        """
        return False

    def get_setup_steps(self) -> list[Callable[[], Any]]:
        """List what a new process must do, beyond imports, to run what this one can."""
        return []

    def reduce_for_pickle(self, value: Any) -> tuple[Any, ...] | None:
        """Say, as `__reduce__` would, how another process rebuilds what pickle cannot take."""
        return None

    def as_input(self, name: str, slot: str, value: Any) -> Tensor | None:
        """Read a `tensor_type` without changing it. None for one that is only a constant."""
        return None

    def format_literal(self, values: str, dtype: str) -> str:
        """Write the code that makes a tensor from a nested list of `values`."""
        return f"np.array({values}, {dtype!r})"

    def requires_gradient(self, value: Any) -> bool:
        """Return whether the user has marked a `tensor_type` as one to differentiate."""
        return False

    def list_submodules(self, module: Any) -> Sequence[tuple[str, Any]]:
        """List a `module_type` and all the modules in it, each with its dotted name."""
        return ()

    def list_tensor_stores(self, module: Any) -> Iterable[MutableMapping[str, Any]]:
        """List the dicts in which one module keeps its own tensors, parameters first."""
        return ()

    def unwrap_function(self, function: Any) -> Any:
        """Return the user's function behind one of the framework's wrappers, for its name."""
        return function

    def get_signature(self, function: Callable[..., Any]) -> inspect.Signature | None:
        """Find the parameters of a function, if they can be known."""
        try:
            return inspect.signature(function)
        except (TypeError, ValueError):
            return None

    def places(self) -> dict[str, str]:
        """List the places present, CPU first, each with the name of its hardware if known."""
        return {"cpu": ""}

    def has_place(self, place: str) -> bool:
        """Return whether the framework accepts a place, as it may one that it does not list."""
        return place in self.places()

    def make_usable(self, place: str) -> bool:
        """Start a place, if it needs that. Return whether the framework then accepts it."""
        return self.has_place(place)

    def is_trusted_place(self, place: str) -> bool:
        """Return whether a reference may run on the device `place`, as it may not on a plug-in."""
        return False

    def place_of(self, value: Any) -> str:
        """Name the place that a `tensor_type` is on."""
        return "cpu"

    def diagnose_gpu(self, capability: float) -> str:
        """Return whether the framework accepts `place`, which it may do without listing it."""
        return ""

    def get_base_place(self, place: str) -> str:
        """Return the device behind a place, which differs if the place only selects a library."""
        return place

    def get_default_places(self, case: Case) -> list[str]:
        """Select the CPU, and the first accelerator of each kind."""
        return [p for p in self.places() if ":" not in p and self.get_base_place(p) == p]

    def normalize_place(self, place: Any) -> str:
        """Return the key in `places()` for a user's spelling of it."""
        return str(place).strip().replace("cuda", "gpu").removesuffix(":0")

    def get_default_modes(self, case: Case, place: str, timing: bool) -> Sequence[str]:
        return ["eager"]

    def keeps_strides(self, mode: str) -> bool:
        """Return whether a view reaches the operator as a view in this mode."""
        return False

    def tracks_each_input(self, mode: str) -> bool:
        """Return whether one tensor of a list can require a gradient by itself in this mode."""
        return True

    def is_key(self, tensor: Tensor) -> bool:
        """Return whether an input is the two words of a random key."""
        return False

    def with_other_seed(self, value: Any, seed: int) -> Any:
        """Return a generator or a key like `value`, from another seed. None if it is neither."""
        return None

    def seeded(self, seed: int) -> AbstractContextManager[Any]:
        """Seed the framework's generators, and restore them."""
        return nullcontext()

    def configured(self, case: Case) -> AbstractContextManager[Any]:
        """Set up the framework's global state for a check, and restore it."""
        return nullcontext()

    def release_cached_memory(self) -> None:  # noqa: B027
        """Return unused device memory to the driver, so that an idle worker holds none."""

    def limit_threads(self, count: int) -> AbstractContextManager[Any]:
        """Limit the thread pools that threadpoolctl cannot reach, and restore them."""
        return nullcontext()
