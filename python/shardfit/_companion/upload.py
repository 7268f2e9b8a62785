"""The service that uploads a result to Hugging Face. src/run/upload.h is its client."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors

from . import InputError, RunError
from ._uploaded import EARLIER, public_refusal, without_other_code
from .hub import _cause, _redact, _show_progress


@contextmanager
def _hub(repository: str, token: str | None) -> Iterator[HfApi]:
    _redact.tokens.add(token or "")
    try:
        yield HfApi(token=token)
    except InputError:
        raise
    except errors.HFValidationError as error:
        raise InputError(f"{repository}: {_cause(error)}. Give hub_model_id as owner/name.") from None
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise InputError(
                f"{repository}: Hugging Face does not let you write there: {_cause(error)}. Run `hf auth login` or set "
                "HF_TOKEN to a token that may, or turn push_to_hub off."
            ) from None
        raise RunError(f"{repository}: the upload to Hugging Face failed: {_cause(error)}.") from None


def prepare(repository: str, revision: str, private: bool, token: str | None) -> str:
    """Makes the repository and the branch if need be, and returns the repository's whole name."""
    with _hub(repository, token) as api:
        name: str = api.create_repo(repository, private=private, exist_ok=True).repo_id
        api.auth_check(name, write=True)  # The call above passes for any repository that can be read.
        if private and not api.model_info(name).private:
            raise public_refusal(name)
        if revision != "main":
            api.create_branch(name, branch=revision, exist_ok=True)
        return name


def send(repository: str, revision: str, token: str | None, folder: str, files: list[str], show_progress: bool) -> str:
    """In one commit, whose address it returns."""
    _show_progress(show_progress)
    with _hub(repository, token) as api:
        commit = api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=revision,
            allow_patterns=[glob.escape(name) for name in without_other_code(Path(folder), files)],
            delete_patterns=EARLIER,
            commit_message="Upload with shardfit",
        )
        return _redact(commit.commit_url)
