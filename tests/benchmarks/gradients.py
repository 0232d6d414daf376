"""check_grad beside torch's gradcheck, and how it scales, in this process.

python -m tests.benchmarks.gradients
"""

import os

import torch

from tests.benchmarks.support import peak_bytes, race
from tests.support import declare, uniform

KERNELS = {"tanh": torch.tanh, "softmax": lambda x: x.softmax(1)}


def make_checks(function, size, fast_mode):
    x = uniform(size // 32, 32)
    leaf = torch.tensor(x, requires_grad=True)
    return {
        "optest": declare(backend="torch", python_api=function, inputs={"x": x}).check_grad,
        "torch": lambda: torch.autograd.gradcheck(function, leaf, fast_mode=fast_mode),
    }


def print_scaling(size):
    x, calls = uniform(size // 32, 32), []
    suite = declare(
        backend="torch", python_api=lambda x: calls.append(0) or x.tanh(), inputs={"x": x}
    )
    peak = peak_bytes(suite.check_grad)
    run_count = len(calls)
    seconds = race({"optest": suite.check_grad}, rounds=1)["optest"]
    print(
        f"{size:.0e} elements: {run_count} forward runs, {seconds / size * 1e9:.0f} ns an element, "
        f"peak {peak / (2 * x.nbytes):.1f}x the size of inputs plus outputs"
    )


if __name__ == "__main__":
    os.environ["OPTEST_ISOLATION"] = (
        "off"  # the run counts and the memory are those of this process
    )
    for name, function in KERNELS.items():
        small = race(make_checks(function, 1024, fast_mode=False), rounds=3, calls=8)
        large = race(make_checks(function, 1_000_000, fast_mode=True), rounds=5)
        print(
            f"{name}: {small['torch'] / small['optest']:.0f}x faster than full gradcheck at 1,024 "
            f"elements ({small['optest'] * 1e3:.1f} ms); {large['optest'] / large['torch']:.1f}x "
            f"the time of fast mode at 1e6 ({large['optest'] * 1e3:.0f} ms)"
        )
    for size in (100_000, 1_000_000, 10_000_000):
        print_scaling(size)
