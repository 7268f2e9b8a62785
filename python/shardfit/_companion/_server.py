"""The protocol: lines of JSON on one socket, a reply for each request.

The program's first line is {module name: source text} for this folder. It runs this module's text, and calls serve().

    request  [function, {argument: value}]
    reply    ["result", value], or ["input", message] for bad input, or ["failure", message]
             ["bytes", N] and then N bytes, for a function that returns bytes
"""

import fcntl
import importlib
import json
import os
import select
import shlex
import signal
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, BinaryIO

_PACKAGE = "shardfit_companion"


class _Importer:
    """Imports the package from the texts that the program sent."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {f"{_PACKAGE}.{name}".removesuffix(".__init__"): text for name, text in sources.items()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name == _PACKAGE) if name in self._sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def _die_with_parent(lifeline: int) -> None:
    """The kernel sends SIGKILL when the pipe's other end closes, whatever this process is then doing.

    PR_SET_PDEATHSIG would send it when the parent's thread ends, and any thread may start a companion.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    closed_already = select.poll()
    closed_already.register(lifeline)
    if closed_already.poll(0):
        sys.exit()


def _explain(error: Exception) -> tuple[str, str]:
    package = importlib.import_module(_PACKAGE)
    if isinstance(error, package.InputError | package.RunError):
        return "input" if isinstance(error, package.InputError) else "failure", str(error)
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith(_PACKAGE):
        name = error.name.partition(".")[0]
        install = f"{shlex.quote(sys.executable)} -m pip install {name}"
        return "input", f"this job needs the Python package {name}. Run `{install}`."
    return "failure", f"Python failed with {type(error).__name__}: {error}"


def serve(requests: BinaryIO, sources: dict[str, str], service: str, lifeline: str) -> None:
    _die_with_parent(int(lifeline))
    os.set_inheritable(requests.fileno(), False)  # The program learns of this process's end when the socket closes.
    sys.meta_path.insert(0, _Importer(sources))
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    module = None
    with open(requests.fileno(), "wb", closefd=False) as replies:
        for line in requests:
            payload = b""
            try:
                function, arguments = json.loads(line.decode())
                module = module or importlib.import_module(f"{_PACKAGE}.{service}")
                result = getattr(module, function)(**arguments or {})
                payload = result if isinstance(result, bytes) else b""
                reply = encode(["bytes", len(payload)] if isinstance(result, bytes) else ["result", result])
            except Exception as error:
                reply = encode(_explain(error))
            sys.stdout.flush()  # The process is killed when it is no longer needed.
            replies.write(reply.encode(errors="replace") + b"\n" + payload)
            replies.flush()
