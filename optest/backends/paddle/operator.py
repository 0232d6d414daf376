"""An `op_type` in a scope: its bare operators ("kernel"), or under an executor ("static")."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from paddle.base import core

from optest.arrays.dtypes import Array, DType, get_dtype_name, is_inexact
from optest.backends.bands import Bands, copy_with_bands, find_band_overruns
from optest.backends.paddle import places, registry, tensors
from optest.backends.paddle.program import (
    EMPTY,
    GRAD,
    BackwardProgram,
    Program,
    build_forward_program,
    list_output_names,
    make_op_desc,
)
from optest.backends.paddle.resolve import find_shared_variables
from optest.backends.paddle.scope import Scope
from optest.backends.paddle.state import PaddleKernel
from optest.backends.protocol import Binding, Gradients, Result, Results, Step
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import Fallback, NoKernel, Refusal


class OperatorKernel(PaddleKernel):
    writes_every_output = True
    flags = {"FLAGS_enable_pir_in_executor": False, "FLAGS_enable_pir_api": False}

    def __init__(self, case: Case, place: str, mode: str) -> None:
        super().__init__(case, place, mode)
        # Building runs the operator's own code, which infers dtypes and shapes.
        build = partial(
            build_forward_program, case, place == "onednn", infer_shapes=mode == "static"
        )
        self.program = self.call_user(build)
        self.shared = find_shared_variables(case)
        self._backwards: dict[tuple[Any, ...], BackwardProgram] = {}
        self._operators: dict[Program, list[Any]] = {}

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        return ScopeBinding(self, inputs, wrt)

    def get_backward_program(
        self, wrt: Sequence[str], grad_output_names: Sequence[str]
    ) -> BackwardProgram:
        key = (tuple(wrt), tuple(grad_output_names))
        if key not in self._backwards:
            outputs = {output.name for output in self.case.outputs}
            no_grad_names = {tensor.name for tensor in self.case.inputs} - {*wrt, *outputs}
            build = partial(BackwardProgram, self.program, no_grad_names, grad_output_names)
            self._backwards[key] = self.call_user(build)
        return self._backwards[key]

    def build_runner(self, program: Program, scope: Scope) -> Callable[[], Any]:
        for name in list_output_names(program.ops):
            if program.get_variable(name).type() == tensors.VarType.SELECTED_ROWS:
                scope.var(name).get_selected_rows()
            else:
                scope.var(name).get_tensor()
        if self.mode == "static" and program.ops:
            return self.call_user(partial(scope.build_executor, program.desc, self.device))
        if program not in self._operators:
            self._operators[program] = [_create_operator(op) for op in program.ops]
        runs, device = [operator.run for operator in self._operators[program]], self.device
        if len(runs) == 1:
            return partial(runs[0], scope.native, device)
        return lambda: [run(scope.native, device) for run in runs]


def _create_operator(op: Any) -> Any:
    return core.Operator.create(op.serialize_to_string())


class ScopeBinding(Binding):
    def __init__(
        self, kernel: OperatorKernel, inputs: Sequence[Tensor], wrt: Sequence[str]
    ) -> None:
        self.kernel, self.tensors, self.wrt = kernel, inputs, wrt
        self.runners: dict[Program, Callable[[], Any]] = {}
        self.scope = Scope()
        self.grad_output_names: list[str] = []
        self.bands: dict[str, Bands] = {}
        for tensor in inputs:
            self._write_variable(tensor.name, tensor)

    def _write_variable(self, name: str, tensor: Tensor) -> None:
        # An executor's threads could not release NumPy's memory.
        shares_memory = (
            self.kernel.mode == "kernel" and self.kernel.has_bands and bool(tensor.data.size)
        )
        if shares_memory:
            copy, self.bands[name] = copy_with_bands(tensor.data)
            tensor = tensor.with_data(copy)
        tensors.fill(self.scope.var(name).get_tensor(), tensor, self.kernel.device, shares_memory)

    def find_overruns(self) -> dict[str, str]:
        return find_band_overruns(self.bands)

    def _get_runner(self, program: Program) -> Callable[[], Any]:
        if program not in self.runners:
            self.runners[program] = self.kernel.build_runner(program, self.scope)
        return self.runners[program]

    def forward(self) -> Step:
        return Step(self._get_runner(self.kernel.program), self._read_outputs)

    def _read_outputs(self, _: Any) -> Results:
        program, results = self.kernel.program, {}
        self._require_own_kernels(program)
        for output in self.kernel.case.outputs:
            if result := self._read_variable(
                program, self.kernel.shared.get(output.name, output.name)
            ):
                static = self.kernel.mode == "static" and output.name not in self.kernel.shared
                inferred = program.get_inferred(output.name) if static else None
                results[output.name] = result._replace(inferred=inferred)
            elif output.expected is not None and output.expected.shape == (0,):
                results[output.name] = Result(output.expected)  # it appears unwritten
        return results

    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        output_grads = {self.kernel.shared.get(n, n): grad for n, grad in output_grads.items()}
        self.grad_output_names = list(output_grads)
        program = self.kernel.get_backward_program(self.wrt, self.grad_output_names)
        for name in [*self.grad_output_names, *(zero.removesuffix(GRAD) for zero in program.zeros)]:
            if output := self._read_variable(self.kernel.program, name):
                grad = output_grads[name] if name in output_grads else np.zeros_like(output.data)
                self._write_variable(name + GRAD, Tensor(name, name, grad, output.lod or ()))
            else:
                self.scope.var(name + GRAD).get_tensor()
        return Step(self._get_runner(program), lambda _: self._read_gradients(program))

    def _read_gradients(self, program: BackwardProgram) -> Gradients:
        self._require_own_kernels(program)
        written = list_output_names(program.ops)
        results = {
            n: n + GRAD in written and self._read_variable(program, n + GRAD) for n in self.wrt
        }
        return {name: result.data if result else None for name, result in results.items()}

    def inputs(self) -> dict[str, Array]:
        return self._peek_arrays({tensor.name: tensor.name for tensor in self.tensors})

    def get_grad_outputs(self) -> dict[str, Array]:
        shared = self.kernel.shared.values()
        return self._peek_arrays(
            {name: name + GRAD for name in self.grad_output_names if name not in shared}
        )

    def _peek_arrays(self, variables: Mapping[str, str]) -> dict[str, Array]:
        results = {
            name: tensors.peek(self._get_dense_tensor(variable))
            for name, variable in variables.items()
        }
        return {name: result.data for name, result in results.items() if result}

    def _read_variable(self, program: Program, name: str) -> Result | None:
        if program.get_variable(name).type() == tensors.VarType.SELECTED_ROWS:
            return tensors.read_rows(self.scope.var(name).get_selected_rows())
        return tensors.read(self._get_dense_tensor(name))

    def _get_dense_tensor(self, name: str) -> Any:
        dense = self.scope.var(name).get_tensor()
        if dense._is_initialized() and dense._layout() == "ONEDNN":
            # Its layout may be blocked; the fetch operator reorders it.
            fetch = make_op_desc("fetch", {"X": [name]}, {"Out": ["@fetched"]})
            fetch._set_attr("col", 0)
            self.scope.var("@fetched").get_fetch_list()
            with suppress(Refusal):  # the backward's workspace cannot be reordered
                self.kernel.call_user(
                    partial(_create_operator(fetch).run, self.scope.native, tensors.CPU)
                )
                dense = core.get_fetch_variable(self.scope.native, "@fetched", 0)
        return dense

    def _require_own_kernels(self, program: Program) -> None:
        """Raise if a bare operator fell back, which leaves its outputs on the CPU, unblocked."""
        place = self.kernel.place
        if place == "cpu" or self.kernel.mode != "kernel":
            return
        for op in program.ops:
            written = self._list_initialized_tensors(program, list_output_names([op]))
            if written and not any(_is_on_place(place, tensor) for tensor in written):
                read = self._list_initialized_tensors(program, op.input_arg_names())
                _require_no_fallback(op.type(), place, _get_dtypes(read), _get_dtypes(written))

    def _list_initialized_tensors(self, program: Program, names: Sequence[str]) -> list[Any]:
        nonempty_names = [name for name in names if name != EMPTY]
        dense = [
            name for name in nonempty_names if program.get_variable(name).type() == tensors.DENSE
        ]
        dense_tensors = [self.scope.var(name).get_tensor() for name in dense]
        return [tensor for tensor in dense_tensors if tensor._is_initialized()]


def _get_dtypes(dense_tensors: Sequence[Any]) -> list[DType]:
    return [tensors.get_numpy_dtype(tensor._dtype()) for tensor in dense_tensors]


def _require_no_fallback(
    op_type: str, place: str, read: Sequence[DType], written: Sequence[DType]
) -> None:
    """Raise unless an operator whose outputs are all on the CPU has a reason for that."""
    registered = registry.get_kernel_dtypes(op_type, place)
    if not registered:
        raise Fallback(f"it has no {op_type} kernel, and Paddle ran the CPU's")
    # Floats select the kernel; integers beside them are indices.
    dispatch_dtypes = [
        get_dtype_name(d) for d in [d for d in read if is_inexact(d)] or read or written
    ]
    if registered.isdisjoint(dispatch_dtypes):
        raise NoKernel(
            f"no kernel for the dtype: its {op_type} takes {', '.join(sorted(registered))}, "
            f"not {dispatch_dtypes[0]}"
        )
    # Shapes and counts are returned on the CPU by design.
    if any(map(is_inexact, written)):
        raise Fallback(f"Paddle passed over its {op_type} kernel, and ran the CPU's")


def _is_on_place(place: str, tensor: Any) -> bool:
    if place == "onednn":
        return bool(tensor._layout() == "ONEDNN")
    return places.get_place_name(tensor._place()) == place
