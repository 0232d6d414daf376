"""The text of the failures and skips of the checks that Paddle's test files call."""

from __future__ import annotations

from optest.execution.failures.op_test import GradientsNotClose, OpTestReason
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates


@format_message.register
def _format_gradients_not_close(failure: GradientsNotClose) -> str:
    if failure.mismatch:
        detail = format_message(failure.mismatch)
    else:
        detail = f"it has shape {list(failure.actual_shape)}, not {list(failure.expected_shape)}"
    return f"{failure.msg_prefix}: the gradient of {failure.input_name!r} differs: {detail}"


register_templates(
    {
        OpTestReason.NOT_IN_SCHEMA: "{names!j}, which {operator} does not have",
        OpTestReason.UNSUPPORTED_FEATURE: "{feature}",
        OpTestReason.IN_NO_CHECK_SET: "the outputs in no_check_set: {names!j}",
    }
)
