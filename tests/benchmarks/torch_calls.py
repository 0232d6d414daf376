"""Prints calls of torch's operators for `optest sweep`, from the samples of its OpInfo database.

python -m tests.benchmarks.torch_calls [--dtype NAME] [--samples N] > calls.txt

Only the shapes, dtypes and constants are kept. The sweep makes up the values.
"""

import argparse
import warnings

import torch

from optest.backends.torch.library import TorchLibrary
from optest.errors import DeclarationError
from optest.sweep.notation import parse_line
from tests.benchmarks.torch_operators import DTYPES, Key, applies, chosen_samples, operators


def written(value):
    if torch.is_tensor(value) and value.layout == torch.strided:
        return f'Tensor({list(value.shape)},"{str(value.dtype).removeprefix("torch.")}")'
    if isinstance(value, torch.dtype):
        return f"Dtype({str(value).removeprefix('torch.')})"
    if isinstance(value, (list, tuple)):
        items = "".join(f"{written(each)}," for each in value)
        return f"list[{items}]" if isinstance(value, list) else f"tuple({items})"
    return repr(value)


def line_of(name, sample):
    """None for a call that the notation cannot hold, or that names its device."""
    arguments = [*map(written, (sample.input, *sample.args))]
    arguments += [f"{key}={written(value)}" for key, value in sample.kwargs.items()]
    line = f"torch.{name}({', '.join(arguments)})"
    try:
        has_tensors = bool(parse_line(line).tensors)
    except DeclarationError:
        return None
    return line if has_tensors and not {"device", "requires_grad"} & {*sample.kwargs} else None


def public_name(op):
    namespace, _, name = op.name.rpartition(".")
    library = TorchLibrary()
    spaces = [each for each in (namespace, namespace or "Tensor") if each in library.namespaces]
    found = (each for each in spaces if library.find_operator(each, name))
    return next((f"{each}.{name}".lstrip(".") for each in found), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: float32")
    parser.add_argument("--samples", type=int, default=1, help="for each operator and dtype")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for op in operators(""):
        for dtype in options.dtype or ["float32"]:
            if (name := public_name(op)) and applies(op, getattr(torch, dtype), "stability"):
                samples = chosen_samples(op, Key(op.full_name, dtype, ""), options.samples)
                for line in filter(None, (line_of(name, sample) for _, sample in samples)):
                    print(line)


if __name__ == "__main__":
    main()
