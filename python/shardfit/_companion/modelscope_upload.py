"""The service that uploads a result to ModelScope, with the functions of upload.py."""

import fnmatch
import glob
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from . import InputError, RunError
from ._uploaded import EARLIER, public_refusal, without_other_code
from .hub import _cause, _redact


@contextmanager
def _hub(repository: str, token: str | None) -> Iterator[Any]:
    os.environ.setdefault("MODELSCOPE_LOG_LEVEL", str(logging.WARNING))
    _redact.tokens.add(token or "")
    from modelscope_hub import HubApi, errors

    try:
        with redirect_stdout(io.StringIO()):  # It prints a table of what it has sent.
            yield HubApi(token=token)
    except InputError:
        raise
    except (errors.AuthenticationError, errors.PermissionDeniedError) as error:
        raise InputError(
            f"{repository}: ModelScope does not let you write there: {_cause(error)}. Run `modelscope login` or set "
            "MODELSCOPE_API_TOKEN to a token that may. For Hugging Face, add --use_hf true."
        ) from None
    except (errors.InvalidParameter, errors.NotExistError) as error:
        raise InputError(
            f"{repository}: ModelScope refuses it: {_cause(error)}. Give hub_model_id as owner/name, and as "
            "hub_revision only a branch that is there."
        ) from None
    except Exception as error:
        raise RunError(f"{repository}: the upload to ModelScope failed: {_cause(error)}.") from None


def _branch(revision: str) -> str:
    return "master" if revision == "main" else revision


def prepare(repository: str, revision: str, private: bool, token: str | None) -> str:
    """Makes the repository if need be, since an upload would make a public one. Returns its whole name."""
    with _hub(repository, token) as api:
        user = api.whoami().username
        name = repository if "/" in repository else f"{user}/{repository}"
        if not api.repo_exists(name, "model"):
            # The client would declare Apache-2.0, which the base model's licence may not allow.
            api.create_repo(name, "model", visibility="private" if private else "public", license="Other")
        if private and getattr(api.get_repo(name, "model").visibility, "name", "") != "PRIVATE":
            raise public_refusal(name)
        if _branch(revision) != "master":  # The client cannot make a branch.
            api.list_repo_files(name, "model", revision=revision)
        return name


def send(repository: str, revision: str, token: str | None, folder: str, files: list[str], show_progress: bool) -> str:
    """Earlier weights go once these are there. Returns the repository's name."""
    names = without_other_code(Path(folder), files)
    commit = {"revision": _branch(revision), "commit_message": "Upload with shardfit"}
    with _hub(repository, token) as api:
        patterns = list(map(glob.escape, names))
        # Its cache would be a file in the folder, and would skip files that another branch has got.
        api.upload_folder(
            repository,
            "model",
            folder,
            allow_patterns=patterns,
            use_cache=False,
            disable_tqdm=not show_progress,
            **commit,
        )
        others = {file.path for file in api.list_repo_files(repository, "model", revision=_branch(revision))} - {*names}
        if earlier := sorted(path for pattern in EARLIER for path in fnmatch.filter(others, pattern)):
            api.delete_files(repository, "model", earlier, **commit)
    return f"{repository} on ModelScope"
