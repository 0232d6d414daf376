"""The text of every failure and skip. Importing this registers it with `format_message`."""

from optest.reporting.messages import (  # noqa: F401
    distribution,
    edge,
    gradient,
    isolation,
    mismatch,
    op_test,
    output,
    timing,
    transforms,
)
from optest.reporting.messages.general import format_console_lines, format_test_failure

__all__ = ["format_console_lines", "format_test_failure"]
