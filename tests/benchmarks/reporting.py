"""How long `optest report --html` takes on 100,000 records.

python -m tests.benchmarks.reporting [RECORDS [PAGE]]
"""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from tests.support import python

WORKERS = 8
DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
SUITE = """
import numpy as np, optest

class Test(optest.BenchmarkSuite):
    backend, python_api, reference = "numpy", np.tanh, np.tanh
    inputs = {"x": optest.Dense((100, 100))}

    def backward(self, x, dy):
        return dy / np.cosh(x) ** 2

    def test_right(self):
        self.check_output()
        self.check_grad()
        self.check_output_stability()
        self.timeit_output(iters=100)
        self.timeit_against(np.sin, iters=64)

    def test_wrong(self):
        self.python_api = np.sin
        self.check_output()
"""
WEIGHTS = (40, 25, 14, 15, 5, 1)  # of the checks above


def record_sample_checks(directory):
    """Return the two rows of each check in one real run."""
    (directory / "test_sample.py").write_text(SUITE)
    python("-m", "unittest", cwd=directory, OPTEST_RESULTS="sample")
    (file,) = (directory / "sample").iterdir()
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    return list(zip(rows[::2], rows[1::2], strict=True))


def write_copies(checks, count, directory):
    directory.mkdir()
    rng = random.Random(0)
    for worker in range(WORKERS):
        with (directory / f"{worker}.jsonl").open("w") as file:
            for serial in range(worker, count, WORKERS):
                operator, dtype = f"op{rng.randrange(count // 100 + 1)}", rng.choice(DTYPES)
                names = {"operator": operator, "dtype": dtype, "process": str(worker)}
                names |= {"test": f"test_{operator}.Test.test_{dtype}_{serial}", "serial": serial}
                for row in rng.choices(checks, WEIGHTS)[0]:
                    print(json.dumps(row | names, separators=(",", ":")), file=file)


def main(count=100_000, page=None):
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        page = Path(page).absolute() if page else directory / "report.html"
        write_copies(record_sample_checks(directory), int(count), directory / "results")
        size = sum(file.stat().st_size for file in (directory / "results").iterdir())
        start_time = time.perf_counter()
        process = python("-m", "optest", "report", "results", "--html", page, cwd=directory)
        seconds = time.perf_counter() - start_time
        assert (process.returncode, process.stderr) == (0, ""), process.stderr
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(process.stdout.splitlines()[-1], f"({size / 1e6:.0f} MB of JSON Lines)")
        print(f"optest report --html: {seconds:.1f} s, {peak / 1e3:.0f} MB of memory")
        print(f"the page: {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
