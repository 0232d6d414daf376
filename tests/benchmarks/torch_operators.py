"""optest's alarms on torch's own operators, over the samples of torch's OpInfo database.

python -m tests.benchmarks.torch_operators [--only TEXT] [--dtype NAME] [--samples N] [--jobs N]

Each sample gets check_output_stability, and check_grad where OpInfo says that there is a backward.
An alarm is a false one or a fault in torch: only reading it can tell. Each operator runs in a child
process, so a crash or a hang costs one check, which counts as an error.
"""

import argparse
import collections
import contextlib
import gc
import io
import itertools
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import unittest
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_leaves, tree_map_only

import optest

DTYPES = ("float64", "float32", "bfloat16", "float16")
CHECKS = ("stability", "grad")
PASS, UNVERIFIED, ALARM, ERROR, SKIP = VERDICTS = (
    "pass",
    "cannot verify",
    "alarm",
    "error",
    "skip",
)
SEED = 0
SECONDS_A_CHECK = 30
MESSAGE_LINES, MESSAGE_WIDTH = 3, 200
ROW = "{:<10}{:>8}{:>8}{:>15}{:>8}{:>8}{:>7}{:>12}"
# No functions of their inputs, beside those that OpInfo marks as such (the empty* family).
LEFT_OUT = (
    "jiterator_",  # compiled for CUDA only, though OpInfo lists dtypes for the CPU
    "bmm.triton_optimized",  # likewise
    "resize_",  # growing a tensor exposes uninitialised memory
    "as_strided.partial_views",  # reads the storage outside its input
)


class Key(NamedTuple):
    """One check. Without a sample, it stands for drawing the samples."""

    operator: str
    dtype: str
    check: str
    sample: int | None = None  # its place in OpInfo's list


def operators(only):
    return [
        op
        for op in opinfo.op_db
        if only in op.full_name
        and not getattr(op, "has_nondeterministic_output", "empty" in op.name)
        and not op.full_name.startswith(LEFT_OUT)
    ]


def applies(op, dtype, check):
    if dtype not in op.supported_dtypes("cpu"):
        return False
    return check != "grad" or (
        op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    )


def is_usable(sample, requires_grad):
    """No tensor is empty and, for a gradient, there is one to differentiate."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if requires_grad and not any(x.requires_grad for x in tensors):
        return False
    return all(x.numel() for x in tensors)


def chosen_samples(op, key, count):
    """Usable samples with their numbers: one from each of `count` stretches of OpInfo's list."""
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(SEED)
    dtype, requires_grad = getattr(torch, key.dtype), key.check == "grad"
    samples = op.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False)
    usable = [(i, sample) for i, sample in enumerate(samples) if is_usable(sample, requires_grad)]
    if len(usable) <= count:
        return usable
    rng = random.Random(f"{SEED} {key.operator} {key.dtype}")
    edges = [len(usable) * i // count for i in range(count + 1)]
    return [rng.choice(usable[start:end]) for start, end in itertools.pairwise(edges)]


def as_gradcheck_calls_it(op, sample):
    def function(*args, **kwargs):
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, *args, **kwargs))

    return function


def updated_arguments(op, args, kwargs):
    """Those that the call changes, such as running statistics, which a user names in `inplace`."""
    copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    op.op(*copies[0], **copies[1])
    before, after = (dict(enumerate(a)) | k for a, k in ((args, kwargs), copies))
    tensors = [key for key, x in before.items() if getattr(x, "layout", None) == torch.strided]
    return [key for key in tensors if not torch.allclose(before[key], after[key], 0, 0, True)]


def run_check(op, sample, check):
    args = (sample.input, *sample.args)
    function = as_gradcheck_calls_it(op, sample) if check == "grad" else op.op
    inplace = updated_arguments(op, args, sample.kwargs)
    call = optest.Op(function, args, sample.kwargs, backend="torch", inplace=inplace)
    if check == "grad":
        call.check_grad(each_alone=False)
    else:
        call.check_output_stability(equal_nan=True)


def outcome_of(error):
    """The verdict and the message for what a check raised."""
    if isinstance(error, optest.CheckFailure):
        return UNVERIFIED if isinstance(error, optest.CannotVerify) else ALARM, str(error)
    if isinstance(error, unittest.SkipTest):
        return SKIP, str(error)
    return ERROR, f"{type(error).__name__}: {error}"


def attempt(pipe, key, function, *args):
    """Tells the parent what begins and how it ends. Returns the result, or None on failure."""
    pipe.send((key, None))
    signal.alarm(SECONDS_A_CHECK)
    try:
        result = function(*args)
    except Exception as error:
        pipe.send((key, outcome_of(error)))
        return None
    pipe.send((key, (PASS, "")))
    return result


def check_operator(pipe, op, options, done):
    """The child's work: every check of one operator that is not done yet."""
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    for dtype, check in itertools.product(options.dtype or DTYPES, CHECKS):
        key = Key(op.full_name, dtype, check)
        if key in done or not applies(op, getattr(torch, dtype), check):
            continue
        samples = attempt(pipe, key, chosen_samples, op, key, options.samples)
        for number, sample in samples or ():
            if (numbered := key._replace(sample=number)) not in done:
                attempt(pipe, numbered, run_check, op, sample, check)


class Child:
    """A process that checks one operator, and records the outcomes in the parent's dict."""

    def __init__(self, op, options, outcomes):
        self.op, self.outcomes, self.running = op, outcomes, None
        context = multiprocessing.get_context("fork")
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=check_operator, args=(sender, op, options, outcomes))
        self.process.start()
        sender.close()

    def fileno(self):
        return self.pipe.fileno()

    def listen(self):
        """Takes one message. False once the process has ended."""
        try:
            key, outcome = self.pipe.recv()
        except EOFError:
            return False
        self.running = None if outcome else key
        if outcome and (key.sample is not None or outcome[0] != PASS):
            self.outcomes[key] = outcome
        return True

    def finish(self):
        """Whether the operator is done. If not, the check that ended the process is an error."""
        self.process.join()
        self.pipe.close()
        code = self.process.exitcode
        if self.running:
            hung = code == -signal.SIGALRM
            cause = (
                f"no answer in {SECONDS_A_CHECK} s" if hung else f"crashed with exit code {code}"
            )
            self.outcomes[self.running] = ERROR, cause
        elif code:
            self.outcomes[Key(self.op.full_name, "", "")] = (
                ERROR,
                f"exit code {code} between checks",
            )
        return not self.running


def sweep(ops, options):
    outcomes, waiting, children = {}, collections.deque(ops), []
    while waiting or children:
        while waiting and len(children) < options.jobs:
            children.append(Child(waiting.popleft(), options, outcomes))
        for child in multiprocessing.connection.wait(children):
            if not child.listen():
                children.remove(child)
                if not child.finish():
                    waiting.appendleft(child.op)
    return outcomes


def warm_up():
    """Pays for lazy imports once, and not in every child. One thread is what makes forking safe."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        call = optest.Op(torch.sin, (torch.linspace(0, 1, 8),))
        call.check_output_stability()
        call.check_grad(each_alone=False)
    gc.freeze()


def row(label, verdicts):
    count = collections.Counter(verdicts)
    rate = f"{count[ALARM] / max(count.total(), 1):.2%}"
    return ROW.format(label, count.total(), *(count[verdict] for verdict in VERDICTS), rate)


def print_table(outcomes, dtypes):
    headings = ("checks", "passes", "cannot verify", "alarms", "errors", "skips", "alarm rate")
    print(ROW.format("dtype", *headings))
    for dtype in dtypes:
        print(row(dtype, (verdict for key, (verdict, _) in outcomes.items() if key.dtype == dtype)))
    print(row("all", (verdict for verdict, _ in outcomes.values())))


def print_findings(outcomes):
    keys = sorted(outcomes, key=lambda key: key.operator)
    for selected, key in itertools.product((ALARM, UNVERIFIED, ERROR), keys):
        verdict, message = outcomes[key]
        if verdict == selected:
            sample = "drawing samples" if key.sample is None else f"sample {key.sample}"
            print(f"\n{verdict}: {key.operator} {key.dtype} {key.check} ({sample})")
            for line in message.split("\nrerun")[0].splitlines()[:MESSAGE_LINES]:
                print(f"    {line[:MESSAGE_WIDTH]}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="part of an operator's name, such as 'linalg.'")
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: all four")
    parser.add_argument("--samples", type=int, default=2, help="for each dtype and check")
    parser.add_argument("--jobs", type=int, default=1, help="operators to check at once")
    options = parser.parse_args()
    if min(options.samples, options.jobs) < 1:
        parser.error("--samples and --jobs must be at least 1")
    if not (ops := operators(options.only)):
        parser.error(f"no operator matches {options.only!r}")
    warm_up()
    # OpInfo pins the seed inside a random operator, which hides that it is one.
    opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    outcomes = sweep(ops, options)
    print(f"{len(ops)} operators of torch {torch.__version__}")
    print_table(outcomes, options.dtype or DTYPES)
    print_findings(outcomes)


if __name__ == "__main__":
    main()
