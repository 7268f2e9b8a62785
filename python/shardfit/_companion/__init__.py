"""The companion: a process in which the program reaches the libraries that only Python has.

Each module here without a leading underscore is a service, whose functions take and return JSON values. The program
carries the text of this folder and runs it without the rest of the package, so import only from within it, relatively.
src/companion/companion.h is the client.
"""

import signal


class InputError(Exception):
    """Bad input. The message names the cause and the remedy, and the program ends with status 2."""


class RunError(Exception):
    """The input was good, but the work failed. The program ends with status 1."""


def limit_time(seconds: float) -> None:
    """Ends the process once it has computed for so long from now, even inside one operation. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
