"""All that needs a GPU: `python -m tests.gpu`, from a bare checkout with any one framework.

The checks run side by side, and then the timers, alone. Each part is a process of its own, since a
fault on a GPU corrupts the process that meets it.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import ROOT, installed

REQUIRED_PACKAGES = ("numpy", "attrs", "ml_dtypes", "cloudpickle", "threadpoolctl")
FRAMEWORKS = ("torch", "jax", "paddle")
CHECK_SECONDS, TIMER_SECONDS = 360, 80  # with start-up, under eight minutes in all
HAS_GPU = "import sys, optest; sys.exit(not optest.backends.load(sys.argv[1]).has_place('gpu'))"


def run_python(arguments, seconds=CHECK_SECONDS):
    """Return whether it succeeded, and a report."""
    start_time, command = time.perf_counter(), [sys.executable, *arguments]
    environment = {"OMP_NUM_THREADS": "2", "GLOG_minloglevel": "2", **os.environ}
    try:
        process = subprocess.run(
            command, cwd=ROOT, env=environment, timeout=seconds,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        printed, verdict = process.stdout, "FAILED" if process.returncode else "ok"
    except subprocess.TimeoutExpired as expired:
        printed, verdict = expired.stdout or b"", "OUT OF TIME"
    title = (
        f"== python {' '.join(arguments)}: {verdict} in {time.perf_counter() - start_time:.0f} s"
    )
    return verdict == "ok", f"{title}\n{printed.decode(errors='replace')}"


def list_check_commands(frameworks):
    for name in frameworks:
        yield "-m", "unittest", f"tests.devices.cuda.Test{name.title()}"
    if "paddle" in frameworks and installed("filelock"):
        yield "-m", "unittest", "tests.backends.paddle.test_custom_ops.TestCuda"
    if "torch" in frameworks:
        for kernels in ("first", "second"):
            yield "-m", "tests.benchmarks.kernels", "op", "--place", "gpu", "--set", kernels
        if installed("triton"):
            yield "-m", "unittest", "--buffer", "examples.triton_softmax"


def main():
    if missing := [name for name in REQUIRED_PACKAGES if not installed(name)]:
        return f"install these first: {' '.join(missing)}"
    print(run_python(["-m", "optest", "info"])[1], flush=True)
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:
        gpu_flags = pool.map(lambda name: run_python(["-c", HAS_GPU, name])[0], FRAMEWORKS)
        frameworks = [name for name, has_gpu in zip(FRAMEWORKS, gpu_flags, strict=True) if has_gpu]
        if not frameworks:
            return "no framework finds a GPU, so nothing was run"
        results = list(pool.map(run_python, list_check_commands(frameworks)))
    if "torch" in frameworks:
        results.append(run_python(["-m", "tests.benchmarks.device_timers"], TIMER_SECONDS))
    else:
        print("the kernel benchmark, Triton and the peers' timers need torch, and were left out")
    print(*(report for _, report in results), sep="\n")
    print(*(report.partition("\n")[0] for _, report in results), sep="\n")
    return int(not all(succeeded for succeeded, _ in results))


if __name__ == "__main__":
    sys.exit(main())
