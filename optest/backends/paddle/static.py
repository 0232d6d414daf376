"""A `python_api` built into a static program and run by an executor."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle.base import executor, framework

from optest.arrays.dtypes import Array, get_dtype_name
from optest.arrays.equality import is_bitwise_equal
from optest.backends.calling import Caller
from optest.backends.paddle import state, tensors
from optest.backends.paddle.eager_guard import forbid_eager_tensors
from optest.backends.paddle.program import GRAD
from optest.backends.paddle.scope import Scope
from optest.backends.protocol import Binding, Gradients, Inferred, Results, Step
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import Refusal, Unavailable, get_first_line

# The errors of an operator that rejects its arguments, as opposed to a function that needs values.
OPERATOR_ERROR = re.compile(r"\((InvalidArgument|OutOfRange)\)")
# The same error codes, from code that only works on eager tensors.
NEEDS_EAGER = re.compile(r"but got \S*(Tensor|Variable)|PyLayer")
Call = Callable[[], Sequence[Any]]  # returns the fetched tensors


class Graph:
    """A program under its executor. `fetched` are its outputs, then any gradients."""

    def __init__(
        self,
        programs: Sequence[Any],
        fetched: dict[str, Any],
        grad_output_names: Sequence[str],
        device: Any,
    ) -> None:
        main, startup = programs
        self.scope, self.program, self.fetched, self.grad_output_names = (
            Scope(),
            main,
            fetched,
            grad_output_names,
        )
        if startup.global_block().ops:
            self.scope.build_executor(
                startup if framework.in_pir_mode() else startup.desc, device
            )()
        if fetched:
            self.executor = self.scope.build_executor(_add_fetch_ops(main, fetched), device)

    def run(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        if not self.fetched:
            return []
        for name, tensor in feed.items():
            variable = self.scope.var(name).get_tensor()
            variable._share_data_with(tensor)
            variable.set_lod(tensor.lod())
        results: Sequence[Any] = self.executor(*feed)._move_to_list()
        return results


def _add_fetch_ops(program: Any, values: Mapping[str, Any]) -> Any:
    if not framework.in_pir_mode():
        for variable in program.global_block().vars.values():
            variable.persistable |= variable.is_data
        return executor._add_feed_fetch_ops(
            program, {}, [*values.values()], "feed", "fetch", True
        ).desc
    with paddle.static.program_guard(program):
        for column, value in enumerate(values.values()):
            paddle._pir_ops.fetch(value, f"fetch{column}", column).persistable = True
    return program


class StaticKernel(state.PaddleKernel):
    """Builds a function into programs: in the default IR for "static", in the new for "pir"."""

    backward_includes_forward = True
    flags = {
        "FLAGS_enable_pir_in_executor_trace_run": True
    }  # avoids a thread pool for each program

    def __init__(self, case: Case, place: str, mode: str, caller: Caller) -> None:
        super().__init__(case, place, mode)
        if any(tensor.sparsity or tensor.buffer for tensor in case.inputs):
            raise Unavailable("static programs take no Sparse or Buffer tensors")
        if case.state:
            raise Unavailable("a static program cannot update its inputs in place")
        self.caller = caller
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().activate())
            stack.enter_context(state.with_tracer(None))
            stack.enter_context(_disable_call_stacks())
            if self.mode == "pir" and not framework.in_pir_mode():
                stack.enter_context(paddle.pir_utils.IrGuard())
            yield

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        return StaticBinding(self, inputs, wrt)

    def get_graph(self, wrt: Sequence[str] = (), grads: Mapping[str, Array] | None = None) -> Graph:
        key = (tuple(wrt), tuple(grads or ()))
        if key not in self._graphs:
            programs = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(*programs):
                variables, fetched = self._build_forward(wrt)
                if missing := [name for name in grads or () if name not in fetched]:
                    raise Unavailable(f"it does not return {missing[0]!r}")
                grad_output_names = [
                    name for name in grads or () if not fetched[name].stop_gradient
                ]
                if grads:
                    grad_outputs, inputs = (
                        {n: grads[n] for n in grad_output_names},
                        {n: variables[n] for n in wrt},
                    )
                    gradients = self.call_user(
                        partial(_append_gradients, fetched, inputs, grad_outputs)
                    )
                    fetched |= {name + GRAD: gradient for name, gradient in gradients.items()}
            build = partial(Graph, programs, fetched, grad_output_names, self.device)
            self._graphs[key] = self.call_user(build)
        return self._graphs[key]

    def _build_forward(self, wrt: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        variables = {}
        for i, tensor in enumerate(self.case.inputs):
            shape = self.case.get_static_shape(tensor)
            variables[tensor.name] = _make_placeholder(
                f"in{i}", shape, tensor.data, len(tensor.lod)
            )
            variables[tensor.name].stop_gradient = tensor.name not in wrt
        values = list(variables.values())
        try:
            with forbid_eager_tensors(self.case):
                returned = self.call_user(self.caller.prepare(values))
        except Refusal as refusal:
            error = refusal.__cause__ or refusal
            if OPERATOR_ERROR.search(str(error)) and not NEEDS_EAGER.search(str(error)):
                raise
            raise Unavailable(
                f"{self.case.label} builds no static program: {get_first_line(error)}"
            ) from error
        outputs = self.caller.name_returned_values(returned, values)
        kind = type(next(iter(variables.values()), None))
        if any(variables and not isinstance(output, kind) for output in outputs.values()):
            raise Unavailable(f"{self.case.label} returns something that is no static variable")
        return variables, {name: y for name, y in outputs.items() if _is_dense(y)}


@contextmanager
def _disable_call_stacks() -> Iterator[None]:
    """Stop Paddle reading the Python stack for each operator, which is half of a small build."""
    previous_limit = vars(sys).get("tracebacklimit")
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if previous_limit is not None:
            sys.tracebacklimit = previous_limit


def _is_dense(output: Any) -> bool:
    return not framework.in_pir_mode() or (output.initialized() and output.is_dense_tensor_type())


def _make_placeholder(
    name: str, shape: Sequence[int | None], like: Array, lod_level: int = 0
) -> Any:
    dims = [-1 if dim is None else dim for dim in shape]
    return paddle.static.data(name, dims, get_dtype_name(tensors.to_paddle(like).dtype), lod_level)


def _append_gradients(
    outputs: Mapping[str, Any], inputs: Mapping[str, Any], grads: Mapping[str, Array]
) -> dict[str, Any]:
    if not grads:
        return {}
    ys = [outputs[name] for name in grads]
    dys = [_make_placeholder(f"grad{i}", outputs[n].shape, grads[n]) for i, n in enumerate(grads)]
    if framework.in_pir_mode():
        from paddle.autograd.ir_backward import grad as differentiate

        gradients = differentiate(ys, list(inputs.values()), dys, allow_unused=True)
    else:
        gradients = paddle.static.gradients(ys, list(inputs.values()), dys)
    return {name: grad for name, grad in zip(inputs, gradients, strict=False) if grad is not None}


class CombinedRun(NamedTuple):
    """One run of a program that holds the forward and the backward, which serves for both."""

    output_grads: Mapping[str, Array]
    graph: Graph
    fetched: Sequence[Any]

    def has_grad_outputs(self, output_grads: Mapping[str, Array]) -> bool:
        stored = self.output_grads
        return stored.keys() == output_grads.keys() and all(
            is_bitwise_equal(stored[name], grad) for name, grad in output_grads.items()
        )

    def replay(self) -> tuple[Graph, Call]:
        return self.graph, lambda: self.fetched


class StaticBinding(Binding):
    def __init__(self, kernel: StaticKernel, inputs: Sequence[Tensor], wrt: Sequence[str]) -> None:
        self.kernel, self.tensors, self.wrt = kernel, inputs, wrt
        self.feed = {f"in{i}": self._make_dense_tensor(tensor) for i, tensor in enumerate(inputs)}
        self.combined_run: CombinedRun | None = None

    def _make_dense_tensor(self, tensor: Tensor) -> Any:
        return tensors.fill(tensors.DenseTensor(), tensor, self.kernel.device)

    def _prepare_forward(self) -> tuple[Graph, Call]:
        graph = self.kernel.get_graph(self.wrt)
        return graph, partial(graph.run, self.feed)

    def _prepare_backward(self, output_grads: Mapping[str, Array]) -> tuple[Graph, Call]:
        graph = self.kernel.get_graph(self.wrt, output_grads)
        grad_outputs = {
            f"grad{i}": self._make_dense_tensor(Tensor(name, name, output_grads[name]))
            for i, name in enumerate(graph.grad_output_names)
        }
        return graph, partial(graph.run, self.feed | grad_outputs)

    def expect_backward(self, output_grads: Mapping[str, Array]) -> None:
        with suppress(Refusal, Unavailable):  # separate runs then attribute the error
            graph, run = self._prepare_backward(output_grads)
            if all(tuple(graph.fetched[n].shape) == grad.shape for n, grad in output_grads.items()):
                self.combined_run = CombinedRun(output_grads, graph, self.kernel.call_user(run))

    def forward(self) -> Step:
        graph, run = self.combined_run.replay() if self.combined_run else self._prepare_forward()

        def read_outputs(fetched: Sequence[Any]) -> Results:
            results = {}
            for (name, variable), dense in zip(graph.fetched.items(), fetched, strict=True):
                if not name.endswith(GRAD) and (result := tensors.read(dense)):
                    shape = tuple(None if dim < 0 else dim for dim in variable.shape)
                    inferred = Inferred(shape, tensors.get_numpy_dtype(variable.dtype))
                    results[name] = result._replace(
                        lod=result.lod or None,
                        inferred=inferred,
                        differentiable=bool(self.kernel.case.op_type) or not variable.stop_gradient,
                    )
            return results

        return Step(run, read_outputs)

    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        # It serves only once: a second backward must really run.
        combined_run, self.combined_run = self.combined_run, None
        if combined_run and combined_run.has_grad_outputs(output_grads):
            graph, run = combined_run.replay()
        else:
            graph, run = self._prepare_backward(output_grads)

        def read_gradients(fetched: Sequence[Any]) -> Gradients:
            by_name = dict(zip(graph.fetched, fetched, strict=True))
            results = {n: n + GRAD in by_name and tensors.read(by_name[n + GRAD]) for n in self.wrt}
            return {name: result.data if result else None for name, result in results.items()}

        return Step(run, read_gradients)

    def inputs(self) -> dict[str, Array]:
        pairs = zip(self.tensors, map(tensors.peek, self.feed.values()), strict=True)
        return {tensor.name: result.data for tensor, result in pairs if result}
