"""Makes .venv, and installs what it lacks of torch and of the given requirements files.

If the Python that runs this script has a suitable torch, the environment borrows it, which saves gigabytes.
"""

from __future__ import annotations

import fnmatch
import importlib.metadata
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

VENV = Path(__file__).resolve().parents[1] / ".venv"
DEFAULT_TORCH = "2.11"
ASKED_TORCH = os.environ.get("TORCH_RELEASE")  # cmake/Torch.cmake knows which releases serve.


def site_folders() -> list[Path]:
    """Where .venv finds packages: its own folder, then a borrowed one."""
    own = next(VENV.glob("lib/python*/site-packages"))
    link = own / "borrowed_torch.pth"
    return [own, Path(link.read_text().strip())] if link.exists() else [own]


def is_installed(requirement: str, folders: list[Path]) -> bool:
    """For name==version, where the version may end in a star."""
    name, wanted = requirement.split("==")
    found = next(iter(importlib.metadata.distributions(name=name, path=[str(folder) for folder in folders])), None)
    return found is not None and fnmatch.fnmatch(found.version, wanted)


def cuda_version(torch: Path) -> str | None:
    match = re.search(r"^cuda\b.*= '([\d.]+)'", (torch / "version.py").read_text(), re.MULTILINE)
    return match[1] if match else None


def suitable_torch(folders: list[Path], release: str) -> Path | None:
    """The torch that an import from these folders would find, if shardfit can be built with it."""
    torch = next((folder / "torch" for folder in folders if (folder / "torch/version.py").exists()), None)
    if torch is None or not is_installed(f"torch=={release}.*", [torch.parent]):
        return None
    if not (torch / "include/ATen/ATen.h").exists() or not (torch / "lib/libtorch_cpu.so").exists():
        return None
    needs_cuda = Path("/dev/nvidiactl").exists() or os.environ.get("CI") == "true"
    return None if needs_cuda and cuda_version(torch) is None else torch


def install(requirements: list[str]) -> None:
    print("Installing", *requirements, "into .venv", file=sys.stderr)
    if subprocess.run([str(VENV / "bin/python"), "-m", "pip", "install", *requirements]).returncode != 0:
        sys.exit("error: pip failed. See docs/install.md.")


def provide_torch() -> Path:
    if torch := suitable_torch(site_folders(), ASKED_TORCH or "*"):  # An earlier choice stands.
        return torch
    release = ASKED_TORCH or DEFAULT_TORCH
    own = site_folders()[0]
    link = own / "borrowed_torch.pth"
    link.unlink(missing_ok=True)
    if not (own / "torch").exists() and (torch := suitable_torch([Path(entry) for entry in sys.path], release)):
        print(f"Using {torch}", file=sys.stderr)
        link.write_text(f"{torch.parent}\n")
        return torch
    install([f"torch=={release}.*"])
    return own / "torch"


def cuda_headers(torch: Path) -> list[str]:
    """The package with the crt/ headers, which torch's own CUDA packages leave out."""
    version = cuda_version(torch)
    if version is None:
        return []
    return [f"nvidia-cuda-nvcc-cu12=={version}.*" if version.startswith("12.") else f"nvidia-cuda-crt=={version}.*"]


def main() -> None:
    if ASKED_TORCH and not re.fullmatch(r"\d+\.\d+", ASKED_TORCH):
        sys.exit(f"error: TORCH_RELEASE is {ASKED_TORCH}. Give two numbers, such as {DEFAULT_TORCH}.")
    if not (VENV / "bin/pip").exists() or not (VENV / "bin/python").exists():
        if sys.version_info < (3, 10):  # noqa: UP036
            sys.exit("error: torch needs Python 3.10 or later. Name one with `make PYTHON=...`.")
        venv.create(VENV, with_pip=True, symlinks=True, clear=True)
    lines = [line.partition("#")[0].strip() for name in sys.argv[1:] for line in Path(name).read_text().splitlines()]
    wanted = [*cuda_headers(provide_torch()), *filter(None, lines)]
    if missing := [requirement for requirement in wanted if not is_installed(requirement, site_folders())]:
        install(missing)


if __name__ == "__main__":
    main()
