"""How long edge cases, transforms and samplers take, and how that grows with the inputs.

python -m tests.benchmarks.edge_cases
"""

import contextlib
import statistics

import optest
from optest import Dense, Op
from tests.benchmarks.support import race
from tests.support import framework

X = Dense((4, 6), low=-2, high=2)


def expect_failure(check, *args):
    def run():
        with contextlib.suppress(optest.CheckFailure):
            check(*args)
            raise SystemExit("the fault was not found")

    return run


def main():
    paddle, torch = framework("paddle"), framework("torch")
    ones = torch.ones(64, 64)
    noise = Op(lambda x: torch.randn_like(x) * 1.03, (ones,))
    dropout = Op(lambda x: torch.dropout(x, 0.309, True) != 0, (ones,))
    benchmarks = {
        "edge cases, torch multiply": Op(
            torch.mul, (X, X), reference=lambda a, b: a * b
        ).check_edge_cases,
        "edge cases, Paddle multiply": Op(
            paddle.multiply, (X, X), reference=lambda a, b: a * b
        ).check_edge_cases,
        "transforms, torch multiply": Op(torch.mul, (X, X)).check_transforms,
        "a scale 3% off": expect_failure(noise.check_distribution, statistics.NormalDist()),
        "a rate 3% off": expect_failure(
            dropout.check_distribution, lambda x: torch.rand_like(x) > 0.3
        ),
    }
    for size in (24, 10**6, 10**7):
        benchmarks[f"every check, tanh of {size} elements"] = Op(
            torch.tanh, (torch.randn(size),)
        ).check_all
    for count in (12, 25, 50):
        op = Op(lambda *xs: sum(xs), (X,) * count, backend="torch")
        benchmarks[f"edge cases, a sum of {count} inputs"] = op.check_edge_cases
    for name, seconds in race(benchmarks, rounds=1).items():
        print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
