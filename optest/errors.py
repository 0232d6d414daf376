"""The exceptions, by what is at fault: the test, the kernel or the route."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from optest.outcomes import Failure, UserFailure

MIN_SIMILARITY = 0.4  # of difflib's ratio; a suggestion costs little even if it is far off
MAX_LISTED_NAMES = 20  # valid names; more would bury the message
MAX_CAUSE_LENGTH = 300  # characters


class DeclarationError(Exception):
    """The test is wrong. unittest reports an error."""


class CheckFailure(AssertionError):
    """The kernel is wrong. unittest reports a failure. `failure` says how, as data."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        is_typed = bool(args) and isinstance(args[0], Failure)
        self.failure = cast("Failure", args[0]) if is_typed else UserFailure(str(self))


class CannotVerify(CheckFailure):
    """The check could not tell right from wrong, which is never a pass."""


class BackwardRaised(CheckFailure):
    """The forward accepted the inputs, and the backward did not."""


class Refusal(Exception):
    """The user's code raised an exception, which is this one's `__cause__`.

    It is the only error that a check may take for "this input does not apply". If it ends a check,
    the user sees the cause instead.
    """

    function_label = ""  # such as "reference"


class Unavailable(Exception):
    """A back end cannot run the operator on this place or in this mode."""


class NoKernel(Unavailable):
    """The place has no kernel for the dtype."""


class Fallback(NoKernel):
    """The place has no kernel for the operator, so the framework would use the CPU's."""


class Misplaced(Fallback):
    """The operator was given inputs on the CPU, and did its work on a device."""


def wrap_user_error(label: str, error: BaseException) -> Refusal:
    """Wrap an exception of the user's function `label`."""
    wrapped = Refusal(f"{label} raised {type(error).__name__}: {get_first_line(error)}")
    wrapped.__cause__, wrapped.function_label = error, label
    return wrapped


def make_unknown_name_error(
    kind: str, name: object, valid: Iterable[str], owner: str = ""
) -> DeclarationError:
    """Build the error for a misspelt name, with the nearest valid one."""
    import difflib

    by_lower = {each.lower(): each for each in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=MIN_SIMILARITY)
    message = f"unknown {kind} {name!r}" + (f" of {owner}" if owner else "")
    message += f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else "."
    if len(by_lower) <= MAX_LISTED_NAMES:
        message += f" Valid: {', '.join(sorted(by_lower.values())) or 'none'}."
    return DeclarationError(message)


def get_first_line(error: BaseException) -> str:
    """Return the cause of `error` in one line, without a framework's call stack."""
    text = str(error).split("Error Message Summary:")[-1]
    lines = [line.strip() for line in text.splitlines() if line.strip(" -")]
    return lines[0][:MAX_CAUSE_LENGTH] if lines else type(error).__name__
