"""Files of models from Hugging Face and ModelScope, through their own clients and into their own caches.

src/run/locate.cc says which files are wanted. A `repository` is the fields of Repository.
"""

import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars, get_session

from . import InputError, RunError

_CONFIG = "config.json"
_NESTED_CODE = "*/*.py"  # A star matches a slash too, and only the code beside the config is the model's.


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    cache_dir: str | None
    token: str | None  # None: the client finds the user's.
    on_modelscope: bool


class _Redactor:
    """The clients repeat addresses and headers in their logs and errors."""

    def __init__(self) -> None:
        self.tokens = {os.environ.get(name, "").strip() for name in ("HF_TOKEN", "MODELSCOPE_API_TOKEN")}
        self._make_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._record)

    def __call__(self, text: object) -> str:
        clean = re.sub(r"(?<=://)[^/\s]+@|(?<=Bearer )\S+", "", str(text))
        for token in filter(None, self.tokens):
            clean = clean.replace(token, "...")
        return clean

    def _record(self, *args: Any, **keys: Any) -> logging.LogRecord:
        record = self._make_record(*args, **keys)
        record.msg, record.args = self(record.getMessage()), ()
        return record


_redact = _Redactor()
get_session().timeout = constants.HF_HUB_ETAG_TIMEOUT  # Listing a repository would otherwise wait for ever.


def _repository(fields: dict[str, Any]) -> Repository:
    repo = Repository(**fields)
    _redact.tokens.add(repo.token or "")
    return repo


def _cause(error: BaseException) -> str:
    """In one line. The clients wrap an error of the network in advice for their own callers."""
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return " ".join(_redact(error).split())[:400].rstrip(".") or type(error).__name__


@contextmanager
def _explaining(repo: Repository) -> Iterator[None]:
    hub = "ModelScope" if repo.on_modelscope else _redact(constants.ENDPOINT)
    try:
        yield
    except ModuleNotFoundError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{repo.id}: this model is gated. Accept its terms at {hub}/{repo.id}, and run `hf auth login` or set "
            "HF_TOKEN to a token that may read it."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f'{repo.id}: it has no revision "{repo.revision}". Give one of its branches, tags or commits.'
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{repo.id}: there is no such folder, and {hub} has no such model or denies access. Check the spelling. "
            "If the model is private, run `hf auth login` or set HF_TOKEN; if it is ModelScope's, set "
            "USE_MODELSCOPE_HUB=1."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        start = f'{repo.id}: the cache lacks files of revision "{repo.revision}", and'
        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"{start} HF_HUB_OFFLINE forbids downloads. Unset it, or give the model's folder."
            ) from None
        raise InputError(
            f"{start} {hub} cannot be reached: {_cause(error)}. Check the network, set HF_ENDPOINT to a mirror, or "
            "give the model's folder."
        ) from None
    except errors.EntryNotFoundError:
        raise InputError(
            f'{repo.id}: revision "{repo.revision}" has no {_CONFIG}. Choose a repository that holds a whole model in '
            "the transformers format, not GGUF or an adapter."
        ) from None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise InputError(
                f"{repo.id}: {hub} refuses it: {_cause(error)}. Check the spelling, the revision and the token."
            ) from None
        raise RunError(
            f"{repo.id}: the download from {hub} failed: {_cause(error)}. Check the network and the cache's disk, and "
            "run the command again."
        ) from None


def _show_progress(shown: bool) -> None:
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:  # Otherwise the user has chosen.
        (enable_progress_bars if shown else disable_progress_bars)()


def _from_modelscope(repo: Repository, patterns: list[str], *, cached_only: bool) -> str:
    os.environ.setdefault("MODELSCOPE_LOG_LEVEL", str(logging.WARNING))
    from modelscope import snapshot_download

    folder: str = snapshot_download(
        repo.id,
        revision="master" if repo.revision == "main" else repo.revision,
        cache_dir=repo.cache_dir,
        token=repo.token,
        allow_patterns=patterns,
        ignore_patterns=[_NESTED_CODE],
        local_files_only=cached_only,
    )
    return folder


def in_modelscope_cache(repository: dict[str, Any]) -> str | None:
    """The folder, without using the network."""
    repo = _repository(repository)
    root = Path(repo.cache_dir or os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").expanduser()
    # Importing modelscope imports torch, which takes seconds. Every layout has a folder that starts with the owner.
    owner = repo.id.partition("/")[0]
    has_owner = any(any(root.glob(f"{above}{owner}*")) for above in ("", "models/", "hub/", "hub/models/"))
    if not has_owner or importlib.util.find_spec("modelscope") is None:
        return None
    try:
        folder = _from_modelscope(repo, [], cached_only=True)
    except Exception:  # Its releases differ in what they raise for a model that is not there.
        return None
    # Only the newest layout of the cache says which revision a folder holds.
    return folder if repo.revision in ("main", Path(folder).name) else None


def in_hugging_face_cache(repository: dict[str, Any]) -> bool:
    repo = _repository(repository)
    with _explaining(repo):
        found = huggingface_hub.try_to_load_from_cache(repo.id, _CONFIG, repo.cache_dir, repo.revision)
    return isinstance(found, str)


def resolve(repository: dict[str, Any]) -> str:
    """The commit that a revision on Hugging Face now names; the cached one, if the Hub does not answer."""
    repo = _repository(repository)
    _show_progress(False)
    with _explaining(repo):
        config = huggingface_hub.hf_hub_download(
            repo.id, _CONFIG, revision=repo.revision, cache_dir=repo.cache_dir, token=repo.token
        )
    return Path(config).parent.name


def check_room(repository: dict[str, Any], names: list[str]) -> None:
    """Hugging Face's client only warns, file by file, and then fills the disk."""
    repo = _repository(repository)
    _show_progress(False)
    try:
        files = huggingface_hub.snapshot_download(
            repo.id,
            revision=repo.revision,
            cache_dir=repo.cache_dir,
            token=repo.token,
            allow_patterns=[_CONFIG, *names],
            dry_run=True,
        )
    except Exception:  # The download meets the same trouble, and explains it.
        return
    needed = sum(file.file_size or 0 for file in files if file.will_download)
    cache = Path(repo.cache_dir or constants.HF_HUB_CACHE).expanduser()
    disk = shutil.disk_usage(cache)
    if disk.total > 0 and needed > disk.free:  # Some network file systems report no sizes.
        raise RunError(
            f"{repo.id}: the download needs {needed / 2**30:,.1f} GiB, but {cache} has {disk.free / 2**30:,.1f} GiB "
            "free. Free some space, or set HF_HUB_CACHE to a folder on another disk."
        )


def fetch(repository: dict[str, Any], patterns: list[str], show_progress: bool) -> str:
    """Downloads the matching files that the cache lacks, and returns the model's folder there."""
    repo = _repository(repository)
    patterns = [_CONFIG, *patterns]  # The clients complain of patterns that match nothing.
    _show_progress(show_progress)
    with _explaining(repo):
        if repo.on_modelscope:
            return _from_modelscope(repo, patterns, cached_only=constants.HF_HUB_OFFLINE)
        folder: str = huggingface_hub.snapshot_download(
            repo.id,
            revision=repo.revision,
            cache_dir=repo.cache_dir,
            token=repo.token,
            allow_patterns=patterns,
            ignore_patterns=_NESTED_CODE,
        )
        return folder
