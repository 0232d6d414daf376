"""`python -m optest.op_test`: unittest, with this package instead of Paddle's harness."""

import sys
import unittest
from pathlib import Path

from optest.api.aliasing import alias_op_test


def _convert_path_to_module(argument: str) -> str:
    """Add a file's directory to `sys.path`, as these files import their sibling modules."""
    path = Path(argument)
    if path.suffix != ".py" or not path.is_file():
        return argument
    sys.path.insert(0, str(path.resolve().parent))
    return path.stem


alias_op_test()
unittest.main(None, argv=["python -m optest.op_test", *map(_convert_path_to_module, sys.argv[1:])])
