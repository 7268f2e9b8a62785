"""Puts the stand-in for DeepSpeed on the path, as `shardfit run` does."""

from __future__ import annotations

import os
import sys
from importlib import invalidate_caches
from pathlib import Path

from ._errors import InputError
from ._program import find_program


def _folder() -> Path:
    """It lies with the engine's modules. See src/launch/module.h."""
    beside = Path(find_program()).resolve().parent
    modules = Path(os.environ.get("SHARDFIT_MODULES") or beside.parent / "lib/shardfit").absolute()
    for folder in (beside / "deepspeed_api", modules / "deepspeed_api"):
        if (folder / "deepspeed/__init__.py").is_file():
            return folder
    raise InputError(f"{modules} has no folder deepspeed_api. Install or build shardfit again.")


def replace_deepspeed() -> None:
    """Makes `import deepspeed` give shardfit's stand-in, in this process and in those that it starts.

    Call it before DeepSpeed or accelerate is imported, as transformers' Trainer does. No file is changed.
    """
    folder = str(_folder())
    if getattr(sys.modules.get("deepspeed"), "__version__", "").endswith("+shardfit") or folder in sys.path:
        return
    for name in ("deepspeed", "accelerate"):
        if name in sys.modules:
            raise InputError(f"{name} is imported already. Call shardfit.replace_deepspeed() at the top of the script.")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    invalidate_caches()
