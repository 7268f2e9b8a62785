"""A data set on Hugging Face or ModelScope. The hub's client fetches its files into its cache, one at a time."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import huggingface_hub
from huggingface_hub import constants, errors

from . import InputError, RunError
from .hub import _cause, _redact, _repository, _show_progress

_CARD = "README.md"
_STREAM_BLOCK = 4 << 20  # Bytes asked for at once.
_SMALL = 4096  # Bytes. ModelScope's NAME.json, which describes a data set, is no larger.


class _Unreachable(RunError):
    pass


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


class DataRepository:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._repo = _repository(fields)
        self._hub = "ModelScope" if self._repo.on_modelscope else _redact(constants.ENDPOINT)
        _show_progress(False)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        name = self._repo.id
        try:
            yield
        except (InputError, ModuleNotFoundError):
            raise
        except errors.GatedRepoError:
            raise InputError(
                f"{name}: this data set is gated. Accept its terms at {self._hub}/datasets/{name}, and run "
                "`hf auth login` or set HF_TOKEN to a token that may read it."
            ) from None
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status_code", None))
            if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
                other = "Hugging Face's, write hf::" if self._repo.on_modelscope else "ModelScope's, write ms::"
                raise InputError(
                    f"{name}: there is no such file or folder, and {self._hub} has no such data set or revision, or "
                    f"denies access. Check the spelling and the token. If it is {other}{name}."
                ) from None
            if constants.HF_HUB_OFFLINE:
                raise InputError(
                    f"{name}: the cache lacks this data set, and HF_HUB_OFFLINE forbids downloads. Unset it, or give "
                    "the data's files."
                ) from None
            raise _Unreachable(
                f"{name}: the download from {self._hub} failed: {_cause(error)}. Check the network and the cache's "
                "disk, and run the command again."
            ) from None

    def _modelscope(self) -> Any:
        os.environ.setdefault("MODELSCOPE_LOG_LEVEL", str(logging.WARNING))
        from modelscope_hub import HubApi

        return HubApi(token=self._repo.token)

    def _list(self) -> dict[str, Any]:
        repo = self._repo
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError
        if not repo.on_modelscope:
            info = huggingface_hub.dataset_info(repo.id, revision=repo.revision, token=repo.token)
            files = {file.rfilename: "" for file in info.siblings or []}
            return {"revision": info.sha, "version": info.sha, "files": files}
        revision = "master" if repo.revision == "main" else repo.revision
        listed = self._modelscope().list_repo_files(repo.id, "dataset", revision=revision)
        descriptions = (f"{Path(repo.id).name}.json", "configuration.json")
        rows = [
            file for file in listed if file.type != "tree" and (file.path not in descriptions or file.size > _SMALL)
        ]
        version = _digest(sorted((file.path, file.sha256 or "", file.size) for file in rows))
        return {"revision": revision, "version": version, "files": {file.path: file.sha256 or "" for file in rows}}

    def _fetch(self, path: str, sha256: str, revision: str) -> str:
        repo = self._repo
        if not repo.on_modelscope:
            return huggingface_hub.hf_hub_download(
                repo.id, path, repo_type="dataset", revision=revision, cache_dir=repo.cache_dir, token=repo.token
            )
        options = {"revision": revision, "cache_dir": repo.cache_dir, "local_files_only": constants.HF_HUB_OFFLINE}
        return str(
            self._modelscope().download_file(repo.id, "dataset", path, expected_sha256=sha256 or None, **options)
        )

    def find(self, records: str, wanted: dict[str, Any]) -> dict[str, Any]:
        """The last answer is kept in the folder `records`. It serves without a network, and while it is up to date."""
        repo = self._repo
        record = Path(records) / f"{_digest([self._hub, repo.id, repo.revision, wanted])[:32]}.json"
        known: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            known = json.loads(record.read_text())
        if known and constants.HF_HUB_OFFLINE:
            return known
        try:
            with self.explaining():
                found = self._list()
        except _Unreachable:
            if not known:
                raise
            return known
        if found["version"] == known.get("version"):
            return known
        from ._splits import choose_files

        files, card = found["files"], ""
        if _CARD in files:
            with self.explaining():
                card = Path(self._fetch(_CARD, files[_CARD], found["revision"])).read_text("utf-8", "replace")
        found["files"] = [[path, files[path]] for path in choose_files(repo.id, list(files), card, **wanted)]
        if not records:
            return found
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            draft = record.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(found))
            draft.replace(record)
        return found

    def download(self, path: str, sha256: str, only_cached: bool) -> str | None:
        repo = self._repo
        with self.explaining():
            if only_cached and not repo.on_modelscope:
                found = huggingface_hub.try_to_load_from_cache(repo.id, path, repo.cache_dir, repo.revision, "dataset")
                return found if isinstance(found, str) else None
            _show_progress(os.isatty(2))
            return self._fetch(path, sha256, repo.revision)

    def stream(self, path: str) -> IO[bytes]:
        """Of Hugging Face only. Fetches the ranges that are read, and stores nothing."""
        repo = self._repo
        with self.explaining():
            files = huggingface_hub.HfFileSystem(token=repo.token)
            file = files.open(f"datasets/{repo.id}@{repo.revision}/{path}", block_size=_STREAM_BLOCK)
        return io.BufferedReader(_Stream(file, self))


class _Stream(io.RawIOBase):
    """Keeps a failure of the network from passing for a damaged file."""

    def __init__(self, file: Any, repository: DataRepository) -> None:
        self._file, self._repository = file, repository

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._repository.explaining():
            return int(self._file.readinto(buffer))
