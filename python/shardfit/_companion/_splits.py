"""Which files of a data set make up a subset and a split, by the rules of the datasets library."""

import logging
import mimetypes
import tempfile
from pathlib import Path
from typing import Any

import datasets

from . import InputError

_ROW_FORMATS = {"arrow", "csv", "json", "parquet", "text"}


def _is_media(file: str) -> bool:
    kind = mimetypes.guess_type(file)[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or file.lower().endswith(".webp")  # Python 3.13 knows it.


def _choose_subsets(name: str, root: Path, wanted: list[str]) -> list[dict[str, Any]]:
    """As arguments for the library. Where the card names no subsets, a folder is one."""
    named = datasets.get_dataset_config_names(str(root))
    if wanted == ["all"] and "all" not in named:
        wanted = named
    chosen: list[dict[str, Any]] = []
    for subset in wanted:
        if subset not in named and not (named == ["default"] and (root / subset).is_dir()):
            raise InputError(f'{name}: there is no subset "{subset}". Choose from: {", ".join(named)}.')
        chosen.append({"name" if subset in named else "data_dir": subset})
    if not chosen and len(named) > 1 and datasets.get_dataset_default_config_name(str(root)) is None:
        raise InputError(f'{name}: choose a subset, as in "{name}:{named[0]}". It has: {", ".join(named)}.')
    return chosen or [{}]


def _files_of(name: str, root: Path, subset: dict[str, Any], splits: list[str]) -> list[str]:
    builder = datasets.load_dataset_builder(str(root), cache_dir=str(root.parent / "cache"), **subset)
    if builder.name not in _ROW_FORMATS:
        raise InputError(f'{name}: its files are of the kind "{builder.name}", not rows. Save it as Parquet.')
    by_split = {str(split): files for split, files in builder.config.data_files.items()}
    for split in splits:
        if split not in by_split:
            raise InputError(
                f'{name}: there is no split "{split}". Name one of {", ".join(by_split)}, as in '
                f'"{name}@{next(iter(by_split))}", or as "split" in its entry.'
            )
    return [file for split in splits for file in by_split[split]]


def choose_files(name: str, files: list[str], card: str, subsets: list[str], splits: list[str], part: str) -> list[str]:
    """`files` are all that the data set has, `card` is its README, and `part` a folder of it to keep to.

    The library is shown empty files of the same names. So it needs nothing downloaded, and finds no code to run.
    """
    if f"{Path(name).name}.py" in files and "data_files:" not in card:
        raise InputError(f"{name}: a script makes this data set, and code is never run. Give its data files instead.")
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub.repocard").setLevel(logging.ERROR)  # It warns of a card without settings.
    # The library goes by the commonest kind of file, and the pictures that rows name outnumber those of the rows.
    files = [file for file in files if not _is_media(file)]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "rows"
        root.mkdir()
        paths = {str(root / file): file for file in files if (root / file).resolve().is_relative_to(root)}
        for path in map(Path, paths):
            if path.suffix != ".py" and path.name not in ("dataset_infos.json", ".huggingface.yaml"):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        (root / "README.md").write_text(card, encoding="utf-8")
        try:
            chosen = [{**each, "data_dir": part} if part else each for each in _choose_subsets(name, root, subsets)]
            found = [file for subset in chosen for file in _files_of(name, root, subset, splits or ["train"])]
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).replace(str(root), name).split())[:300].rstrip(".")
            raise InputError(f"{name}: its rows cannot be found: {cause}. Give its data files instead.") from None
    if not paths.keys() >= set(found):
        raise InputError(f"{name}: its README.md names files outside the data set. Give its data files instead.")
    return [paths[file] for file in found]
