"""A sheet of an Excel workbook as JSON Lines. Every cell is text, as in a CSV file, and an empty one is null."""

import datetime
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from . import InputError
from ._cell_text import is_part_of_date, number_text, time_text

_MOST_TITLE_ROWS = 20
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")

Row = list[str | None]
Merges = dict[int, dict[int, tuple[int, int]]]  # {first row: {first column: (last row, last column)}}, from 0.


class _Fault(str):
    """Why a cell has no text, and the remedy. Only a column that is read is refused for it."""


def _text(cell: Any) -> str | None:
    value = cell.value
    if cell.data_type == "e":
        return _Fault(f"holds the error {value}. Mend its formula; if the cell is text, put an apostrophe before it.")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value)) or None
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and is_part_of_date(cell.number_format):
        return _Fault(
            f"holds the date {value.date()} but shows only a part of it, as when Excel takes 1/2 or 3-4 for a date. "
            "Type it again after an apostrophe, or give it the format of a whole date."
        )
    if isinstance(value, datetime.datetime | datetime.time | datetime.timedelta):
        return time_text(value, cell.number_format)
    return None if value is None else str(value)


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some writers state too few.
    rows: Iterator[Any] = sheet.iter_rows()
    return rows


def _merges(sheet: Any) -> Merges:
    """The file lists them after the cells, and openpyxl gives them only with the whole sheet in memory."""
    merges: Merges = {}
    with sheet._get_source() as source:
        text = b""
        while block := source.read(1 << 20):
            text = text[-100:] + block
            for cells in _MERGE.findall(text) if b"mergeCell" in text else ():
                column, first, last_column, last = range_boundaries(cells.decode())
                merges.setdefault(first - 1, {})[column - 1] = last - 1, last_column - 1
    return merges


def _with_merges_filled(rows: Iterator[Row], merges: Merges) -> Iterator[Row]:
    """A cell that spans several rows is stored in the first alone, and belongs to each."""
    spans: dict[int, tuple[int, str | None]] = {}  # By column: the last row, and the text.
    for index, row in enumerate(rows):
        spans = {column: span for column, span in spans.items() if span[0] >= index}
        if spans and not _is_blank(row):
            row += [None] * (max(spans) + 1 - len(row))
            for column, (_, text) in spans.items():
                row[column] = text
        starting = merges.get(index, {}).items()
        spans |= {column: (last, row[column]) for column, (last, _) in starting if column < len(row)}
        yield row


def _choose_sheet(book: Any, name: str, wanted: str, known: set[str]) -> Any:
    """Unless one is `wanted`, the only one with a header: others often hold notes."""

    def first_rows(sheet: Any) -> list[list[str]]:
        rows = ([str(cell.value).strip().casefold() for cell in row if cell.value is not None] for row in _cells(sheet))
        return list(itertools.islice(filter(None, rows), _MOST_TITLE_ROWS + 1))

    if wanted:
        sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == wanted.casefold()]
    else:
        tops = {sheet: first_rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        sheets = [sheet for sheet, top in tops.items() if any(map(known.intersection, top))]
        sheets = sheets or [sheet for sheet, top in tops.items() if top]
    if len(sheets) == 1 or not (sheets or wanted):
        return (sheets or book.worksheets)[0]
    titles = [sheet.title for sheet in sheets or book.worksheets]
    problem = f'there is no sheet "{wanted}"' if wanted else "several sheets may hold the rows"
    raise InputError(f'{name}: {problem}. Name one of {", ".join(titles)}, as in "{name}:{titles[0]}".')


def _rows(file: IO[bytes], name: str, sheet: Any) -> Iterator[Row]:
    """From the sheet's first row on. openpyxl gives either formulas or their results, so both are read if need be."""
    results = None
    for index, cells in enumerate(_cells(sheet)):
        if results is None and any(cell.data_type == "f" for cell in cells):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            results = itertools.islice(_cells(book[sheet.title]), index, None)
        values = next(results) if results else cells
        for cell, result in zip(cells, values, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type != "str":
                raise InputError(
                    f"{name}: the cell {cell.coordinate} is a formula without a result. Open the workbook in a "
                    "spreadsheet program and save it; if the cell is text, put an apostrophe before its =."
                )
        yield [_text(cell) for cell in values]


def _is_blank(row: Row) -> bool:
    return not any(cell and cell.strip() for cell in row)


def _names(row: Row) -> list[str]:
    return [(cell or "").strip() for cell in row]


def lines_of_sheet(
    file: IO[bytes], name: str, sheet: str, fields: list[str], by_position: bool, note_title: Callable[[str], None]
) -> Iterator[str]:
    """The header is the row that names most of `fields`. Rows that are skipped give empty lines."""
    warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions, which are not read.
    known = {field.casefold() for field in fields}
    chosen = _choose_sheet(openpyxl.load_workbook(file, read_only=True), name, sheet, known)
    merges = _merges(chosen)
    rows = enumerate(_with_merges_filled(_rows(file, name, chosen), merges), start=1)
    filled = ((number, row) for number, row in rows if not _is_blank(row))
    top = list(itertools.islice(filled, _MOST_TITLE_ROWS + 1))
    if not top:
        return
    matches = [[cell for cell in _names(row) if cell.casefold() in known] for _, row in top]
    at = max(range(len(top)), key=lambda index: len(matches[index]))
    if not matches[at]:
        raise InputError(
            f'{name}: none of the first rows is a header that names a known column, such as "{fields[0]}" or '
            f'"{fields[1]}". Add or rename the header, or map its names with "columns".'
        )
    last, header = top[at][0], _names(top[at][1])
    for column in matches[at]:
        if header.count(column) > 1:
            raise InputError(f'{name}: two columns are named "{column}". Rename one.')
    if at > 0:
        note_title(" ".join(filter(None, _names(top[0][1]))))
    read = [index for index, column in enumerate(header) if column.casefold() in known]
    widths = {index: end - index for index, (_, end) in merges.get(last - 1, {}).items()}
    yield from [""] * last
    for number, row in itertools.chain(top[at + 1 :], filled):
        yield from itertools.repeat("{}" if by_position else "", number - last - 1)
        last = number
        row += [None] * (len(header) - len(row))
        for index in read:
            if isinstance(row[index], _Fault):
                raise InputError(f"{name}: the cell {get_column_letter(index + 1)}{number} {row[index]}")
            if not _is_blank(row[index + 1 : index + 1 + widths.get(index, 0)]):
                raise InputError(
                    f'{name}: the header "{header[index]}" is merged over several columns, and row {number} has text '
                    "beyond the first. Give each column a header of its own."
                )
        # As on a new page, or in a header of two rows, whose names are merged down into the second.
        repeats_header = not by_position and all((row[index] or "").strip() == header[index] for index in read)
        cells = {column: cell for column, cell in zip(header, row, strict=False) if column}
        yield "" if repeats_header else json.dumps(cells, ensure_ascii=False)
