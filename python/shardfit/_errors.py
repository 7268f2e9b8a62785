"""One exception for each way in which the program fails."""


class ShardfitError(Exception):
    """The base of the others. `output` is what the program printed before it failed, if that was not shown."""

    output: str = ""


class InputError(ShardfitError, ValueError):
    """A setting, a file or the installation is wrong. The message names the place and the remedy."""


class DoesNotFitError(ShardfitError):
    """The job needs more memory or disk than there is, and was not started. `plan` says what would fit."""


class RunError(ShardfitError, RuntimeError):
    """The input was good, but the work failed or was stopped: a full disk, a lost rank, a loss that is not finite."""
