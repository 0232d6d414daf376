"""Model-sized kernels in float32, float16, bfloat16 and float8: right ones, and ones with a fault.

python -m tests.benchmarks.kernels [JUDGE ...] [--seed N] [--only TEXT] [--set first|second]
                                   [--place PLACE]

The judges, each at its defaults, with the exact formula as the reference:

    op            optest.Op on torch tensors, with a torch reference
    class         optest.OpTest on NumPy arrays, with a NumPy reference
    alone         optest.OpTest with no reference. Only faults of the backward are in play, and
                  "cannot verify" is a fair answer, for up to 40% of the right kernels
    assert_close  torch.testing.assert_close on outputs and gradients
    flash         flash-attention's rule: at most 2x (gradients 3x) the error of the plain formula

Each kernel comes in three builds, as real ones do: one that follows float64 inputs, one that takes
them but computes in float32, and one that refuses any dtype but its own. Each is right in two
styles: rounding once at the end, and rounding intermediates to the storage dtype. A fault counts as
caught only where both right styles passed. Exits 0 if optest's judges have a perfect score.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import torch
from torch import Tensor, float32, float64

import optest
from tests.benchmarks import kernel_formulas, more_kernel_formulas
from tests.benchmarks.kernel_formulas import ALL, FLOAT8, How, Kernel

SETS = {"first": kernel_formulas.KERNELS, "second": more_kernel_formulas.KERNELS}
BUILDS = ("follows float64", "float32 inside", "own dtype only")
DEFAULT_JUDGES = ("op", "flash", "assert_close")
OPTEST_JUDGES = ("op", "class", "alone")
FLASH_OUTPUT_FACTOR, FLASH_GRADIENT_FACTOR = 2, 3
MAX_UNVERIFIED_SHARE = 0.4
ROW = "{:<14}{:>10}{:>14}{:>14}{:>22}{:>19}"


class Trial(NamedTuple):
    """What a judge is given. The reference works in whatever precision its inputs have."""

    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    has_backward: bool


def cast(args: tuple[Tensor, ...], dtype: torch.dtype) -> list[Tensor]:
    return [x.to(dtype) if x.is_floating_point() else x for x in args]


class Case(NamedTuple):
    """One kernel in one dtype and build."""

    label: str
    rights: list[Trial]
    wrongs: dict[str, Trial]
    generator_state: Tensor  # every judge starts from it, so none changes another's data


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def given_dtype(args: tuple[Tensor, ...]) -> torch.dtype:
    return next(x.dtype for x in args if x.is_floating_point() and x.dtype != FLOAT8)


def built(
    kernel: Kernel, dtype: torch.dtype, build: str, fault: str, rounds: bool
) -> Callable[..., Tensor]:
    def run(*args: Tensor) -> Tensor:
        given = given_dtype(args)
        foreign = any(x.is_floating_point() and x.dtype not in (dtype, FLOAT8) for x in args)
        if build == "own dtype only" and foreign:
            raise TypeError(f"only {dtype} is supported")
        inner = float64 if given == float64 and build == "follows float64" else float32
        with contextlib.nullcontext() if args[0].is_cpu else args[0].device:  # for its constants
            out = kernel.formula(How(fault, given if rounds else None), *cast(args, inner))
        return out.to(kernel.result or given)

    return run


def drawn(label: str, kernel: Kernel, dtype: torch.dtype, build: str, seed: int) -> Case:
    torch.manual_seed(seed)
    args = tuple(x.to(dtype) if x.dtype == float32 else x for x in kernel.inputs())

    def reference(*args: Tensor) -> Tensor:
        return kernel.formula(How(), *cast(args, given_dtype(args)))

    def trial(fault: str, rounds: bool) -> Trial:
        return Trial(
            built(kernel, dtype, build, fault, rounds), reference, args, kernel.has_backward
        )

    wrongs = {
        fault: trial(fault, True) for fault, dtypes in kernel.faults.items() if dtype in dtypes
    }
    return Case(label, [trial("", False), trial("", True)], wrongs, torch.get_rng_state())


def cases(kernels: dict[str, Kernel], seed: int, only: str = "") -> Iterator[Case]:
    for (name, kernel), dtype, build in itertools.product(kernels.items(), ALL, BUILDS):
        label = f"{name} {dtype_name(dtype)} ({build})"
        if only in label:
            yield drawn(label, kernel, dtype, build, seed)


def results(f: Callable[..., Tensor], args: Any, dy: Tensor | None) -> list[Tensor]:
    """The output and, given `dy`, each float input's gradient."""
    args = [x.detach().requires_grad_(dy is not None and x.is_floating_point()) for x in args]
    y = f(*args)
    wrt = [x for x in args if x.requires_grad]
    return [y.detach(), *(torch.autograd.grad(y, wrt, dy.to(y.dtype)) if wrt else ())]


def _output_gradient(t: Trial) -> Tensor | None:
    y = t.kernel(*t.args)
    return torch.randn(y.shape).to(y.dtype) if t.has_backward else None


def by_assert_close(t: Trial) -> None:
    dy = _output_gradient(t)
    runs = [(t.kernel, t.args), (t.reference, cast(t.args, float64))]
    for got, exact in zip(*(results(f, args, dy) for f, args in runs), strict=True):
        torch.testing.assert_close(got, exact.to(got.dtype))


def by_flash(t: Trial) -> None:
    dy = _output_gradient(t)
    runs = [(t.kernel, t.args), (t.reference, t.args), (t.reference, cast(t.args, float64))]
    triples = zip(*(results(f, args, dy) for f, args in runs), strict=True)
    for i, (got, plain, exact) in enumerate(triples):
        error, baseline = ((x.to(got.dtype).double() - exact).abs().max() for x in (got, plain))
        allowed = FLASH_GRADIENT_FACTOR if i else FLASH_OUTPUT_FACTOR
        assert error <= allowed * baseline, f"{error / baseline:.1f}x the plain formula's error"


def by_op(t: Trial) -> None:
    op = optest.Op(t.kernel, t.args, reference=t.reference)
    op.check_output()
    if t.has_backward:
        op.check_grad()


def _declared(t: Trial) -> Any:
    def array(x: Tensor) -> Any:
        name = dtype_name(x.dtype)
        return (
            x.float().numpy().astype(getattr(ml_dtypes, name))
            if hasattr(ml_dtypes, name)
            else x.numpy()
        )

    test = type("Test", (optest.OpTest,), {"runTest": lambda self: None})()
    test.backend, test.python_api = "torch", t.kernel
    test.inputs = {f"x{i}": array(x) for i, x in enumerate(t.args)}
    return test


def by_class(t: Trial) -> None:
    test = _declared(t)
    test.reference = lambda *arrays: t.reference(
        *(torch.from_numpy(x.copy()) for x in arrays)
    ).numpy()
    test.check_output()
    if t.has_backward:
        test.check_grad()


def by_alone(t: Trial) -> None:
    _declared(t).check_grad()


JUDGES = {
    "op": by_op,
    "class": by_class,
    "alone": by_alone,
    "assert_close": by_assert_close,
    "flash": by_flash,
}


def verdict(judge: Callable[[Trial], None], trial: Trial) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            judge(trial)
    except AssertionError as error:
        return "cannot verify" if isinstance(error, optest.CannotVerify) else "wrong"
    except Exception as error:
        return f"error {type(error).__name__}: {str(error)[:80]}"
    return "pass"


@dataclasses.dataclass
class Score:
    """One judge's tally. It prints each false alarm and each miss as it meets them."""

    judge: str
    right: int = 0
    alarms: int = 0
    unverified: int = 0
    faults: int = 0
    caught: int = 0
    passed: int = 0
    seconds: float = 0.0  # on the right kernels

    @property
    def alone(self) -> bool:
        return self.judge == "alone"

    def take_turn(self, case: Case) -> None:
        if self.alone and not case.rights[0].has_backward:
            return
        torch.set_rng_state(case.generator_state)
        trusted = self.judge_rights(case)
        for fault in case.wrongs:
            if not self.alone or fault.startswith("d"):
                self.judge_wrong(case, fault, trusted)

    def judge_rights(self, case: Case) -> bool:
        """Whether both right styles got by with no alarm."""
        began = time.perf_counter()
        said = [verdict(JUDGES[self.judge], trial) for trial in case.rights]
        self.seconds += time.perf_counter() - began
        alarms = sum(v != "pass" and not (self.alone and v == "cannot verify") for v in said)
        self.right += len(said)
        self.alarms += alarms
        self.unverified += said.count("cannot verify")
        if alarms:
            print(f"{self.judge}: {case.label}: right kernels: {said}")
        return not alarms

    def judge_wrong(self, case: Case, fault: str, trusted: bool) -> None:
        answer = verdict(JUDGES[self.judge], case.wrongs[fault])
        objected = answer == "wrong" or (self.alone and answer == "cannot verify")
        self.faults += 1
        self.caught += trusted and objected
        self.passed += answer == "pass"
        if trusted and not objected:
            print(f"{self.judge}: {case.label}: {fault}: {answer}")

    def is_perfect(self) -> bool:
        gave_up = self.unverified > MAX_UNVERIFIED_SHARE * self.right
        return not self.alarms and self.caught == self.faults and not gave_up

    def row(self) -> str:
        caught, alarms = f"{self.caught}/{self.faults}", f"{self.alarms}/{self.right}"
        milliseconds = f"{1000 * self.seconds / max(self.right, 1):.0f}"
        return ROW.format(self.judge, caught, self.passed, alarms, self.unverified, milliseconds)


def scored(judges: list[str], chosen: Iterator[Case]) -> dict[str, Score]:
    """The judges take turns on each case, so that a change in load hits them alike."""
    scores = {judge: Score(judge) for judge in judges}
    for number, case in enumerate(chosen):
        # Untimed: each judge's lazy imports, and torch's set-up for these shapes and dtypes.
        for judge in ["flash", *judges] if number == 0 else ["flash"]:
            verdict(JUDGES[judge], case.rights[0])
        for score in scores.values():
            score.take_turn(case)
    return scores


def report(scores: dict[str, Score]) -> None:
    headings = ("caught", "false passes", "false alarms", "right but unverified")
    print("\n" + ROW.format("judge", *headings, "ms a right kernel"))
    for score in scores.values():
        print(score.row())
    if "op" in scores and "flash" in scores:
        ratio = scores["op"].seconds / scores["flash"].seconds
        print(f"op takes {ratio:.1f}x flash's time on right kernels")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("judges", nargs="*", metavar="JUDGE", default=list(DEFAULT_JUDGES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="part of a label, such as 'attention bfloat16'")
    parser.add_argument("--set", choices=SETS, help="default: both")
    parser.add_argument("--place", default="cpu", help="where optest's judges run the kernels")
    options = parser.parse_args()
    os.environ["OPTEST_PLACES"] = options.place
    if not set(options.judges) <= set(JUDGES):
        parser.error(f"the judges are {', '.join(JUDGES)}")
    kernels = SETS[options.set] if options.set else SETS["first"] | SETS["second"]
    scores = scored(options.judges, cases(kernels, options.seed, options.only))
    if not any(score.right for score in scores.values()):
        parser.error(f"there is nothing to judge with --only {options.only!r}")
    report(scores)
    return int(not all(scores[judge].is_perfect() for judge in OPTEST_JUDGES if judge in scores))


if __name__ == "__main__":
    sys.exit(main())
