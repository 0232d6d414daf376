"""What a sweep costs beside a plain loop, how it scales, and what recording costs a step.

python -m tests.benchmarks.sweeping [LINES]
"""

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optest
from tests.benchmarks.support import race
from tests.support import child_environment, framework

MEMORY_LINE_COUNT = 50_000
UNARY = ("tanh", "exp", "sin", "mean", "nn.functional.softmax")
BINARY = ("add", "multiply")
LOOP = """
import sys, optest, paddle
from tests.benchmarks.sweeping import generate_calls
for name, shape, count in generate_calls(int(sys.argv[1])):
    function = eval(f"paddle.{name}")
    args = [optest.Dense(shape, low=-2, high=2) for _ in range(count)]
    op = optest.Op(function, args, modes="eager")
    op.check_output_stability()
    op.check_grad()
"""


def generate_calls(count):
    shapes = itertools.product(range(1, 100), range(2, 12), range(2, 12))
    all_calls = ((name, shape, 1 + (name in BINARY)) for shape in shapes for name in UNARY + BINARY)
    return itertools.islice(all_calls, count)


def make_sweep_command(directory, count, *options):
    lines = (
        f"paddle.{name}(" + f'Tensor({list(shape)},"float32"), ' * tensors + ")"
        for name, shape, tensors in generate_calls(count)
    )
    (directory / "calls.txt").write_text("\n".join(lines))
    results = tempfile.mkdtemp(dir=directory)
    return ["-m", "optest", "sweep", directory / "calls.txt", "--results", results, *options]


def start_python(arguments):
    null = subprocess.DEVNULL
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=child_environment(), stdout=null, stderr=null)


def measure_seconds(arguments):
    start_time = time.perf_counter()
    assert start_python(arguments).wait() == 0
    return time.perf_counter() - start_time


def measure_megabytes(pid):
    """Return the resident memory of a process and its descendants."""
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own_megabytes = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256
        return own_megabytes + sum(map(measure_megabytes, children))
    return 0


def print_speed(directory, count):
    loop = measure_seconds(["-c", LOOP, count])
    one, two = (measure_seconds(make_sweep_command(directory, count, "-n", n)) for n in (1, 2))
    print(f"{count} lines: a plain loop {loop:.1f} s; one worker {one / loop:.2f}x its time")
    print(f"two workers are {one / two:.2f}x as fast as one")


def print_memory(directory):
    process, samples = (
        start_python(make_sweep_command(directory, MEMORY_LINE_COUNT, "--checks", "stability")),
        [],
    )
    while process.poll() is None:
        samples.append(measure_megabytes(process.pid))
        time.sleep(0.5)
    tenths = (f"{samples[len(samples) * i // 10]:.0f}" for i in range(2, 10))
    print(f"MB in all processes over {MEMORY_LINE_COUNT} lines, from the second tenth on:", *tenths)


def iterate_steps():
    paddle, torch = framework("paddle"), framework("torch")
    for name, model, x in (
        ("Paddle resnet18", paddle.vision.models.resnet18(), paddle.randn([2, 3, 224, 224])),
        (
            "Paddle transformer",
            paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(512, 8, 2048), 4),
            paddle.randn([4, 64, 512]),
        ),
        (
            "torch transformer",
            torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(4))),
            torch.randn(64, 4, 512),
        ),
        (
            "torch, one tiny layer",
            torch.nn.TransformerEncoderLayer(32, 4, 64),
            torch.randn(8, 2, 32),
        ),
    ):
        yield name, lambda model=model, x=x: model(x).mean().backward()


def print_recording(directory):
    for name, step in iterate_steps():

        def run_recorded(step=step):
            with contextlib.redirect_stderr(io.StringIO()), optest.record(directory / "calls"):
                step()

        plain_seconds, recorded_seconds = race(
            {"plain": step, "recorded": run_recorded}, rounds=3
        ).values()
        ratio = recorded_seconds / plain_seconds
        print(f"{name}: a step takes {plain_seconds:.3f} s, and {ratio:.2f}x that when recorded")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_speed(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 12_000)
        print_memory(Path(scratch))
        print_recording(Path(scratch))
