"""The text of crashes, and of the reasons for which a check had no worker."""

from __future__ import annotations

import signal

from optest.execution.failures.general import GeneralReason
from optest.isolation.crash import Crash, ExitCause, RunDescription, UnusableCause, WorkerExit
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates

UNUSABLE_CAUSES = {
    UnusableCause.NO_FORK: "this platform has no fork",
    UnusableCause.NOT_STARTED: "no worker process could be started: {}",
    UnusableCause.NOT_PICKLABLE: "the operator cannot be sent to a worker: {}",
    UnusableCause.NOT_REBUILT: "a worker could not rebuild the operator: {}",
    UnusableCause.PATCHED_FUNCTION: "{} is replaced in the test's process, and not in a worker",
    UnusableCause.DECLARED_CALL_CRASHED: "in a worker, {}",
    UnusableCause.OTHER_RESULTS: "a worker gives other results for the declared inputs",
    UnusableCause.REFERENCE_RAISED: "only in a worker, {}",
    UnusableCause.STALLED_IN_CHECK: "in a worker, {}",
}


@format_message.register
def _format_crash(crash: Crash) -> str:
    if not (run := crash.run):
        return f"the worker {format_worker_exit(crash.exit)}"
    subject = run.reference_label or "the operator"
    subject += "'s backward" if run.is_backward else ""
    ending = f", saying {crash.exit.stderr_tail!r}" if crash.exit.stderr_tail else ""
    how = format_worker_exit(crash.exit._replace(stderr_tail=""))
    return f"on {run.route}, {_format_inputs(run)}{subject} {how}{_format_gradients(run)}{ending}"


def _format_inputs(run: RunDescription) -> str:
    if run.dtype and not run.reference_label:
        return f"with its inputs in {run.dtype}, "
    return "on perturbed inputs, " if run.is_perturbed else ""


def _format_gradients(run: RunDescription) -> str:
    if run.only_gradient:
        return f" when only {run.only_gradient!r} requires a gradient"
    return (
        f" when its output gradient is {run.grad_output_layout}" if run.grad_output_layout else ""
    )


def format_worker_exit(worker_exit: WorkerExit) -> str:
    cause, value, stderr_tail = worker_exit
    match cause:
        case ExitCause.SIGNAL:
            text = f"crashed ({signal.strsignal(int(value))})"
        case ExitCause.EXIT:
            text = f"ended the process with status {value}"
        case ExitCause.TIMEOUT:
            text = f"hung for {value:g} s"
        case ExitCause.MEMORY:
            text = "ran out of memory" + (f" (over {value / 2**30:.3g} GB)" if value else "")
        case ExitCause.CORRUPTION:
            text = "raised, and then refused inputs that it had accepted (a sticky device error)"
        case ExitCause.STALL:
            text = "did not return in a forked worker, which has none of the test's thread pools"
    return f"{text}, saying {stderr_tail!r}" if stderr_tail else text


def _format_no_isolation(cause: UnusableCause, detail: Crash | str) -> str:
    return f"crashes and hangs, which would end the run: {UNUSABLE_CAUSES[cause].format(detail)}"


register_templates({GeneralReason.NO_ISOLATION: _format_no_isolation})
