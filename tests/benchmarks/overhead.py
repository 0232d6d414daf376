"""Each check and timer on each back end, beside the bare framework calls that it needs.

The calls that a check makes are counted, and then made again by hand, with no optest between: an
array goes in, the operator or its backward runs, and an array comes out. The two take turns.

python -m tests.benchmarks.overhead
"""

import statistics
import time
from functools import partial
from unittest import mock

import numpy as np

from optest.checks.gradient import verification
from optest.checks.gradient.function import KernelFunction
from optest.execution.run import Run
from tests.benchmarks.support import quiet
from tests.support import declare, framework, uniform

ROUNDS = 15
TIMER_RUNS = 50
paddle, torch, jax = map(framework, ("paddle", "torch", "jax"))


def tanh_backward(x, dy):
    return dy / np.cosh(x) ** 2


class Numpy:
    tanh, up, down = np.tanh, np.array, np.asarray

    def vjp(x):
        return np.tanh(x), partial(tanh_backward, x)


class Paddle:
    tanh, up, down = paddle.tanh, paddle.to_tensor, paddle.Tensor.numpy

    def vjp(x):
        x.stop_gradient = False
        y = paddle.tanh(x)
        return y, lambda dy: paddle.grad(y, x, dy, retain_graph=True)[0]


class Torch:
    tanh, up, down = torch.tanh, torch.tensor, partial(torch.Tensor.numpy, force=True)

    def vjp(x):
        y = torch.tanh(x.requires_grad_())
        return y, lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0]


class Jax:
    tanh, up, down = jax.numpy.tanh, jax.numpy.array, np.asarray

    def vjp(x):
        y, pull = jax.vjp(jax.numpy.tanh, x)
        return y, lambda dy: pull(dy)[0]


BARE = {"numpy": Numpy, "paddle": Paddle, "torch": Torch, "jax": Jax}


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def calls_of(check):
    """The runs that `check` makes, in order, each with its input."""
    calls = []

    def noting(owner, name, describe):
        original = getattr(owner, name)

        def noted(self, *args, **keywords):
            result = original(self, *args, **keywords)
            calls.append(describe(self))
            return result

        return mock.patch.object(owner, name, noted)

    with (
        noting(Run, "__init__", lambda p: ("vjp" if p.wrt else "forward", p.inputs[0].data)),
        noting(Run, "backward", lambda p: ("backward", p.inputs[0].data)),
        noting(KernelFunction, "__call__", lambda f: ("forward", f.run.inputs[0].data)),
    ):
        check()
    return calls


def replay(bare, calls):
    pullbacks = {}
    with jax.enable_x64(True):
        for kind, x in calls:
            if kind == "vjp":
                y, pullbacks[x.dtype] = bare.vjp(bare.up(x))
            else:
                y = (bare.tanh if kind == "forward" else pullbacks[x.dtype])(bare.up(x))
            bare.down(y)


def without_finite_differences(check):
    """Its seconds, less those that finite differences spend on their own arithmetic."""
    spent = {"verify": [], "__call__": [], "gradients": []}
    verify = verification.verify_gradient

    def clocked(name, function):
        def timed(*args, **keywords):
            began = time.perf_counter()
            result = function(*args, **keywords)
            spent[name].append(time.perf_counter() - began)
            return result

        return timed

    def with_runs_clocked(*args):
        with (
            mock.patch.object(
                KernelFunction, "__call__", clocked("__call__", KernelFunction.__call__)
            ),
            mock.patch.object(
                KernelFunction,
                "compute_gradients",
                clocked("gradients", KernelFunction.compute_gradients),
            ),
        ):
            return verify(*args)

    with mock.patch.object(verification, "verify_gradient", clocked("verify", with_runs_clocked)):
        total = seconds(check)
    return total - sum(spent["verify"]) + sum(spent["__call__"] + spent["gradients"])


def in_turns(*measures):
    rounds = [[measure() for measure in measures] for _ in range(ROUNDS)]
    return [statistics.median(side) * 1e3 for side in zip(*rounds, strict=True)]


def check_cell(bare, check):
    by_hand = partial(replay, bare, calls_of(check))
    optest_time, manual_time = in_turns(
        partial(without_finite_differences, check), partial(seconds, by_hand)
    )
    return f"{optest_time:.1f} / {manual_time:.1f}" + "*" * (optest_time > 2 * manual_time + 2)


def timer_cell(timer, call):
    def loop():
        for _ in range(TIMER_RUNS):
            result = call()
        jax.block_until_ready(result)

    optest_time, manual_time = in_turns(
        partial(seconds, partial(timer, TIMER_RUNS)), partial(seconds, loop)
    )
    return f"{optest_time:.1f} / {manual_time:.1f}"


def cells(backend, x):
    bare = BARE[backend]
    suite = declare(backend=backend, python_api=bare.tanh, inputs={"x": x}, modes="eager")
    suite.outputs, suite.backward = {"y": np.tanh(x)}, tanh_backward
    against = partial(suite.check_against, bare.tanh)
    for check in (suite.check_output, suite.check_output_stability, against, suite.check_grad):
        yield check_cell(bare, check)
    yield timer_cell(suite.timeit_output, partial(bare.tanh, bare.up(x)))
    yield timer_cell(suite.timeit_grad, partial(bare.vjp(bare.up(x))[1], bare.up(x)))


if __name__ == "__main__":
    print("ms in optest / ms by hand; * marks a check that is over twice that plus 2 ms")
    print("back end | elements | output | stability | against | grad | timeit_output | timeit_grad")
    for backend in BARE:
        for shape in ((8, 16), (100, 300), (1000, 1000)):
            with quiet():
                row = list(cells(backend, uniform(*shape, dtype="float32")))
            print(backend, np.prod(shape), *row, sep=" | ")
