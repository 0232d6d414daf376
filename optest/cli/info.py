"""`optest info`."""

from __future__ import annotations

import argparse
from typing import Any

from optest.cli.common import OK


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="list back ends, places and versions")
    parser.set_defaults(action=_run_info)


def _run_info(args: argparse.Namespace) -> int:
    from optest import backends
    from optest.execution.environment import describe_machine
    from optest.execution.gpus import diagnose_unusable_gpu

    for key, value in describe_machine().items():
        print(f"{key}: {value}")
    for name in backends.list_backend_names():
        try:
            backend = backends.load(name)
        except Exception as error:  # from importing a framework; it must not hide the others
            print(f"back end {name}: {error}")
            continue
        places = [f"{p} ({device})" if device else p for p, device in backend.places().items()]
        modes = ", ".join(backend.modes)
        print(f"back end {name} {backend.version()}: places {', '.join(places)}; modes {modes}")
        if diagnosis := diagnose_unusable_gpu(backend):
            print(f"  {diagnosis}")
    return OK
