"""Data files that are not plain text, and data sets on hubs, as text that src/rows/ reads a block at a time.

A compressed file gives its own bytes. A table gives JSON Lines, so that a line's number is its row's.
"""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from . import InputError, RunError

_BLOCK = 1 << 20  # Bytes.
_TABLES = {".arrow", ".csv", ".json", ".jsonl", ".parquet", ".tsv", ".xlsx"}

Opener = Callable[[IO[bytes]], Any]


def _zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_COMPRESSIONS: dict[bytes, Opener] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,  # pzstd starts with a frame to skip.
}
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_TAR_MARK = slice(257, 262)


def _bytes_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_BLOCK), b"")


def _unpacked(file: IO[bytes], name: str) -> Iterator[bytes]:
    first = file.read(_BLOCK)
    is_packed = first.startswith((*_ARROW, *_COMPRESSIONS, b"PK\x03\x04")) or first[_TAR_MARK] == b"ustar"
    if is_packed and b"\0" in first:
        raise InputError(f"{name}: it holds a table or an archive, not text. Unpack it, and give what it holds.")
    yield first
    yield from _bytes_of(file)


def _in_blocks(lines: Iterator[str]) -> Iterator[bytes]:
    """The rows before a fault are given before it is raised, for a job that needs no more."""
    block = io.BytesIO()
    try:
        for line in lines:
            block.write(line.encode(errors="surrogatepass") + b"\n")
            if block.tell() >= _BLOCK:
                yield block.getvalue()
                block = io.BytesIO()
    except Exception:
        if block.tell():
            yield block.getvalue()
        raise
    yield block.getvalue()


def _only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    members = [each for each in archive.namelist() if not each.endswith("/") and not Path(each).name.startswith(".")]
    if len(members) != 1:
        raise InputError(f"{name}: this archive has {len(members)} files, not one. Unpack it, and give the folder.")
    return archive.open(members[0])


def _blocks(file: IO[bytes], name: str, sheet: str, fields: list[str], by_position: bool) -> Iterator[bytes]:
    with file:
        start = file.read(8)
        file.seek(0)
        if start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            if "xl/workbook.xml" in archive.namelist():
                from ._workbook import lines_of_sheet

                yield from _in_blocks(lines_of_sheet(file, name, sheet, fields, by_position, _titles.append))
            elif {"[Content_Types].xml", "mimetype", "Index/Document.iwa"} & set(archive.namelist()):
                raise InputError(f"{name}: this kind of office document is not read. Save it as .xlsx or CSV.")
            else:
                yield from _unpacked(_only_member(archive, name), name)
        elif start.startswith(_ARROW):
            from ._arrow import lines_of_table

            yield from _in_blocks(lines_of_table(file, name, start, fields))
        else:
            unpack = next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None)
            yield from _unpacked(unpack(file), name) if unpack else _bytes_of(file)


class _Reading:
    """One block ahead, so that the next is made while the program tokenises."""

    _thread = ThreadPoolExecutor(1)

    def __init__(self, name: str, blocks: Iterator[bytes]) -> None:
        self._name, self._blocks = name, blocks
        self.next: Future[bytes] = self._thread.submit(self._make)

    def _make(self) -> bytes:
        try:
            return next(self._blocks, b"")
        except (InputError, RunError, ModuleNotFoundError, MemoryError):
            raise
        except Exception as error:  # Each library has its own for a damaged file.
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            if "Frame requires too much memory" in cause:
                raise InputError(
                    f"{self._name}: it was compressed with a long window. Unpack it with `zstd -d --long=31`."
                ) from None
            raise InputError(
                f"{self._name}: this file is damaged or cut short: {cause}. Download or save it again."
            ) from None

    def take(self) -> bytes:
        block = self.next.result()
        self.next = self._thread.submit(self._make)
        return block


_reading: _Reading
_titles: list[str] = []


def start(path: str, name: str, repository: dict[str, Any] | None, **expected: Any) -> str:
    """Opens a file for read(): `path` is within the repository, if one is given. Returns the title above its rows."""
    global _reading
    if repository:
        from ._hub_rows import DataRepository

        file = DataRepository(repository).stream(path)
    else:
        file = Path(path).open("rb")  # noqa: SIM115
    _titles.clear()
    _reading = _Reading(name, _blocks(file, name, **expected))
    _reading.next.result()
    return "".join(_titles[:1])


def read() -> bytes:
    """Empty at the end."""
    return _reading.take()


def _check_guess(folder: str, files: list[Path], chosen: set[Path]) -> None:
    """Where neither a card nor a name tells the training rows, the library takes the commonest format, at any depth."""
    remedy = "Name the files to read, or move them to a folder of their own."
    top, deep = ([file for file in sorted(chosen) if (len(file.parts) > 1) == nested] for nested in (False, True))
    if top and deep:
        raise InputError(f"{folder}: it has rows in {top[0]}, and in a subfolder too, such as {deep[0]}. {remedy}")
    places, formats = {file.parent for file in chosen}, {file.suffix for file in chosen}
    for file in files:
        if (
            file.parent in places
            and file.suffix in _TABLES - formats
            and not file.name.startswith((".", "dataset_info"))
        ):
            raise InputError(
                f"{folder}: it has subfolders, and rows in two formats: {min(chosen)} and {file}. {remedy}"
            )


def find_in_folder(folder: str, **wanted: Any) -> list[str]:
    """The files, relative to `folder`, of a data set that is laid out as on a hub."""
    from ._splits import choose_files

    root = Path(folder)
    files = [str(path.relative_to(root)) for top in root.glob("[!.]*") for path in (top, *top.rglob("*"))]
    card = root / "README.md"
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    files = sorted(file for file in files if (root / file).is_file())
    chosen = choose_files(folder, files, text, **wanted)
    is_whole = not wanted["subsets"] and wanted["splits"] in ([], ["train"])
    if is_whole and not text.startswith("---") and not any("train" in file for file in chosen):
        _check_guess(folder, list(map(Path, files)), set(map(Path, chosen)))
    return chosen


def find_on_hub(repository: dict[str, Any], records: str, **wanted: Any) -> dict[str, Any]:
    """{"revision": to download, "version": that differs if a file does, "files": [[path, SHA-256 or ""]]}."""
    from ._hub_rows import DataRepository

    return DataRepository(repository).find(records, wanted)


def download(repository: dict[str, Any], path: str, sha256: str, only_cached: bool) -> str | None:
    """Its place in the hub's cache. None if it is `only_cached`, is not there, and can be streamed instead."""
    from ._hub_rows import DataRepository

    return DataRepository(repository).download(path, sha256, only_cached)
