"""Simulates rounding in JAX's primitives, by interpreting the jaxpr of a forward or a backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optest.arrays.dtypes import Array
from optest.backends.rounding import KINDS, Kind, Lineage, Simulator

SIMULATED_DTYPES = ("float64", "complex128", "float32")
INLINED_CALLS = ("jit", "pjit", "closed_call")


class Value:
    """An array of the interpreted program."""

    def __init__(self, array: Any, lineage: Lineage) -> None:
        self.array, self.lineage = array, lineage


class JaxSimulator(Simulator):
    xp = jnp

    def track(self, tensor: Any) -> Any:
        return tensor  # it is a constant of the jaxpr, as every float array that is stored

    def run[T](self, call: Callable[[], T]) -> T:
        program, shapes = jax.make_jaxpr(call, return_shape=True)()
        arrays = [value.array for value in self._evaluate(program, [])]
        result: T = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
        return result

    def gather(self, tensor: Any, indices: Array) -> Array:
        is_traced = isinstance(tensor, jax.core.Tracer)
        return super().gather(tensor.to_concrete_value() if is_traced else tensor, indices)

    def _evaluate(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        constants = [Value(each, Lineage(_is_float(each))) for each in program.consts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Value:
            is_literal = isinstance(variable, core.Literal)
            return Value(variable.val, Lineage()) if is_literal else values[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(each) for each in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(each) for each in jaxpr.outvars]

    def _apply(self, equation: Any, operands: Sequence[Value]) -> list[Value]:
        primitive, arrays = equation.primitive, [each.array for each in operands]
        if primitive.name in INLINED_CALLS:
            return self._evaluate(equation.params["jaxpr"], operands)
        self.trace.has_derivative_rule |= primitive.name.startswith("custom_vjp")
        program = core.Jaxpr(
            [],
            [v for v in equation.invars if not isinstance(v, core.Literal)],
            equation.outvars,
            [equation],
            equation.effects,
        )
        variables = [
            a
            for v, a in zip(equation.invars, arrays, strict=True)
            if not isinstance(v, core.Literal)
        ]
        results = jax.core.eval_jaxpr(program, [], *variables)
        floats = [each for each in arrays if _is_float(each)]
        is_elementwise = (
            all(np.shape(each) in ((), np.shape(results[0])) for each in floats)
            if results
            else True
        )
        kind = KINDS.get(primitive.name, Kind.FUNCTION if is_elementwise else Kind.OPAQUE)
        lineage = self.derive_lineage(kind, [each.lineage for each in operands])
        for operand in operands:
            operand.lineage = operand.lineage._replace(addition_count=0)
        return [
            Value(self.round_result(kind, each, lineage, floats), lineage)
            if _is_float(each)
            else Value(each, Lineage())
            for each in results
        ]

    def _tile(self, noise: Any, like: Any) -> Any:
        """NumPy does this, as JAX would compile it for each shape."""
        return np.resize(noise, like.shape).astype(like.dtype)


def _is_float(array: Any) -> bool:
    return str(getattr(array, "dtype", "")) in SIMULATED_DTYPES and hasattr(array, "shape")
