"""The immutable form of a declaration, which back ends and checks read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from optest.arrays.dtypes import (
    FLOAT64,
    TFLOAT32,
    Array,
    DType,
    Precision,
    get_dtype_name,
    is_inexact,
    upcast_dtype,
)
from optest.case.tensor import Output, Tensor
from optest.case.tree import Node, copy_mutable

Argument = tuple[str, Node]  # a name, and what is passed


class Call(NamedTuple):
    """The arguments of a call, with a `Leaf` for each input tensor."""

    positional: tuple[Argument, ...] = ()
    keywords: tuple[Argument, ...] = ()
    by_name: bool = False  # whether the user named the positional ones, as in a dict of inputs

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.positional, *self.keywords

    def map_arguments(self, change: Callable[[str, Node], Node]) -> Call:
        """Return the call with `change(name, node)` in place of each argument."""
        positional, keywords = (
            tuple((name, change(name, node)) for name, node in each) for each in self[:2]
        )
        return Call(positional, keywords, self.by_name)


class ParameterSlot(NamedTuple):
    """The entry in which a module keeps the input `name`, and the user's own tensor there."""

    name: str
    path: str  # within its module, such as "fc.weight"
    store: Any  # a dict, or a list
    key: Any
    original: Any


class ModuleState(NamedTuple):
    """Where a function's modules keep their tensors, and all that a call might change in them."""

    parameter_slots: tuple[ParameterSlot, ...] = ()
    containers: tuple[tuple[Any, Any], ...] = ()  # each dict, list or set, and a copy of it
    owners: tuple[Any, ...] = ()  # the modules whose `vars` are among the containers


NO_MODULES = ModuleState()


class Callee(NamedTuple):
    """One of the user's functions, and how it gets a case's tensors."""

    function: Callable[..., Any]
    label: str  # what the user calls it: "python_api", "reference", "other" and so on
    backend: str
    call: Call
    modules: ModuleState = NO_MODULES
    own_inputs: tuple[Tensor, ...] = ()  # those of its modules' tensors that the operator lacks
    sees: frozenset[str] = frozenset()  # the tensors of the operator's modules that it can use
    shared: frozenset[str] = frozenset()  # the operator's tensors that other modules stand in for


class Derivative(NamedTuple):
    """Makes a case's backward the operator. Its last inputs are the gradients of `outputs`."""

    wrt: tuple[str, ...]
    outputs: tuple[str, ...]


class Tangent(NamedTuple):
    """Makes forward mode the operator. Its last inputs are the tangents of `wrt`."""

    wrt: tuple[str, ...]


class Batched(NamedTuple):
    """Maps the operator over an axis of each input, or over none. The results' is their first."""

    axes: tuple[int | None, ...]


class CastOverride(NamedTuple):
    """Makes each cast to a float dtype that has at least `precision` a cast to `dtype`."""

    precision: Precision
    dtype: DType


@attrs.frozen(eq=False, kw_only=True, slots=False)
class Case:
    """An operator with its inputs, and all else that was declared about it."""

    operator: str = ""  # its name in messages and reports
    backend: str = "numpy"
    op_type: str | None = None  # its name in the framework's registry, if it is run from there
    callee: Callee | None = None
    reference: Callee | None = None
    backward: Callee | None = None
    declared_in: str = "numpy"  # the back end whose tensors the user gave
    call: Call = attrs.Factory(Call)  # as declared, before it is fitted to any one function
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Output, ...] = ()
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    fetch: tuple[str, ...] | None = None
    places: tuple[Any, ...] | None = None
    modes: tuple[str, ...] | None = None
    repeat: int = 1
    inplace: frozenset[str] = frozenset()  # the inputs that a run may change
    state: tuple[str, ...] = ()  # those of them whose final values are results
    held: frozenset[str] = frozenset()  # the inputs that are a module's parameters and buffers
    frozen: frozenset[str] = frozenset()  # those of them that are not trained
    unmarked: frozenset[str] = frozenset()  # declared as needing no gradient, beside some that do
    consumes_output_grad: bool = False
    forward_per_backward: bool = False  # whether each backward must come straight after a forward
    deterministic: bool = False
    allow_tf32: bool | None = None  # None if it is not declared
    atol: float = 0.0  # this and `rtol` widen each comparison that has no tolerances of its own
    rtol: float = 0.0
    is_timed: bool = False  # so the framework's numerical settings stay as the user has them
    device_only: bool = False  # whether the operator must never be run on the CPU
    static_shapes: Mapping[str, tuple[int | None, ...]] = attrs.field(factory=dict)
    seed: int = 0
    reseeds: bool = True  # whether the framework's generator is reset before each forward
    intermediate: frozenset[str] = frozenset()  # outputs that the operator keeps for its backward
    result_slots: tuple[str, ...] | None = None  # of the callee, if not those of op_type's kernel
    default_places: tuple[str, ...] | None = None  # in place of the back end's
    default_modes: tuple[str, ...] | None = None  # in place of the back end's
    check_inferred: bool = True
    checks_result_dtypes: bool = True  # False where a result's dtype cannot be declared
    compute_precision: Precision | None = None  # of the declared `compute_dtype`
    disables_autocast: bool = False  # as a reference run and an upcast run do
    cast_override: CastOverride | None = None  # of those runs
    is_reference: bool = False  # whether it is a reference or the other side of a comparison
    derivative: Derivative | None = None
    transform: Tangent | Batched | None = None  # applied to the operator, or to its `derivative`

    @property
    def function(self) -> Callable[..., Any] | None:
        return self.callee.function if self.callee else None

    @property
    def label(self) -> str:
        """What the user calls the code that this case runs."""
        return self.callee.label if self.callee and not self.op_type else "the operator"

    @property
    def dtype(self) -> str:
        """The dtype that names the case in reports: its first float input's."""
        dtypes = [t.dtype for t in self.inputs] + [o.dtype for o in self.outputs if o.dtype]
        return get_dtype_name(next(filter(is_inexact, dtypes), dtypes[0])) if dtypes else "none"

    @property
    def uses_tf32(self) -> bool | None:
        """Whether to switch TF32 on or off. None to leave it."""
        if self.allow_tf32 is not None or self.is_timed:
            return self.allow_tf32
        return self.compute_precision == TFLOAT32

    @property
    def operands(self) -> list[Tensor]:
        """The inputs, without the prefills of outputs."""
        return [tensor for tensor in self.inputs if not tensor.buffer]

    def get_static_shape(self, tensor: Tensor) -> tuple[int | None, ...]:
        """Return the shape that a static graph is told. A sequence's rows are never known ahead."""
        shape = (None, *tensor.shape[1:]) if tensor.lod else tensor.shape
        return self.static_shapes.get(tensor.name, shape)

    def replace(self, **changes: Any) -> Case:
        """Return a copy with other values in some fields, ten times as fast as `attrs.evolve`."""
        assert changes.keys() <= vars(self).keys()
        case = object.__new__(Case)
        vars(case).update(vars(self), **changes)
        return case

    def replace_input_values(self, arrays: Mapping[str, Array]) -> list[Tensor]:
        return [t.with_data(arrays[t.name]) if t.name in arrays else t for t in self.inputs]

    def map_calls(self, change: Callable[[Call], Call]) -> Case:
        """Return the case with the same change to the call of each of its functions."""
        callees = {name: getattr(self, name) for name in ("callee", "reference", "backward")}
        changed = {name: c and c._replace(call=change(c.call)) for name, c in callees.items()}
        return self.replace(call=change(self.call), **changed)

    @property
    def is_derivative(self) -> bool:
        """Whether the results are gradients or tangents."""
        return self.derivative is not None or isinstance(self.transform, Tangent)

    def upcast(self, to: DType = FLOAT64) -> Case | None:
        """Return the same case with wider floats, or None if no input is narrower than `to`."""
        if all(upcast_dtype(t.dtype, to) == t.dtype for t in self.inputs):
            return None
        return self.replace(
            inputs=tuple(t.upcast(to) for t in self.inputs),
            outputs=tuple(
                Output(o.name, o.slot, dtype=o.dtype and upcast_dtype(o.dtype, to))
                for o in self.outputs
            ),
            compute_precision=None,
            disables_autocast=True,
        )

    def copy_attributes(self) -> dict[str, Any]:
        """Copy the attributes, for a function that is free to change them."""
        return {name: copy_mutable(value) for name, value in self.attributes.items()}
