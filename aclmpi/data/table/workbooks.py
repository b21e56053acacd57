"""Excel and OpenDocument workbooks, with their merged cells filled in."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from string import ascii_uppercase
from typing import Any
from xml.etree import ElementTree

from aclmpi.data.sources.formats import damaged
from aclmpi.data.table import sheets
from aclmpi.data.table.sheets import HEADER_WITHIN, Request, Row, Sheet, count_filled, within
from aclmpi.errors import InputError, listing, suggest

# A sheet is held as one rectangle. Above so many cells, this share of it must be filled.
MAX_SPARSE, MIN_FILLED = 2**22, 0.02
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>(?!</)')
ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

Cell = tuple[int, int]  # row and column, from 0


@dataclass
class Outline:
    """Of a sheet, known before its cells are read."""

    filled: int = 0
    lowest: Cell = (0, 0)
    rightmost: Cell = (0, 0)
    merged: list[tuple[Cell, Cell]] = field(default_factory=list)

    def note(self, cell: Cell, count: int) -> None:
        self.filled, self.lowest = self.filled + count, max(self.lowest, cell)
        self.rightmost = max(self.rightmost, cell, key=lambda each: each[1])

    def check(self, path: Path, name: str) -> None:
        area = (self.lowest[0] + 1) * (self.rightmost[1] + 1)
        if area > MAX_SPARSE and self.filled < MIN_FILLED * area:
            cells = " and ".join(dict.fromkeys(map(_address, (self.lowest, self.rightmost))))
            raise InputError(
                f"{path}: sheet '{name}' is nearly empty, but reaches to cell {cells}. "
                "Clear what lies outside the table."
            )
        within(path, area, sheets.MAX_CELLS, "cells")


def read_workbook(path: Path, request: Request) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows(name: str) -> Iterator[Row]:
        cells = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
        return ((n, [_text(value) for value in row]) for n, row in enumerate(cells, 1))

    try:
        outlines = _outlines(path, request.worksheet) if zipfile.is_zipfile(path) else {}
        for name, outline in outlines.items():
            outline.check(path, name)
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        names, wanted = workbook.sheet_names, request.worksheet
        if wanted and wanted not in names:
            raise InputError(f"{path} has no sheet '{wanted}'. {suggest(wanted, names)}")
        if wanted or len(names) == 1:
            best = [wanted or names[0]]
        else:
            heads = {name: list(itertools.islice(rows(name), HEADER_WITHIN)) for name in names}
            fits = {n: max(request.matches(cells) for _, cells in h) for n, h in heads.items() if h}
            best = [name for name, fit in fits.items() if fit == max(fits.values())]
        if len(best) > 1:
            raise InputError(
                f"{path}: the sheets {listing(best)} fit equally. Name one in data.sheet."
            )
        if not best:
            raise InputError(f"{path} is empty. Export it again.")
        sheet = workbook.get_sheet_by_name(best[0])
        grid: list[list[Any]] = sheet.to_python(skip_empty_area=False)
        merged = sheet.merged_cell_ranges or outlines.get(best[0], Outline()).merged
    except (CalamineError, zipfile.BadZipFile, zlib.error, OSError, EOFError) as error:
        raise damaged(path, error) from None
    except (ElementTree.ParseError, LookupError, ValueError, NotImplementedError) as error:
        raise damaged(path, error) from None
    for number, row in enumerate(grid):
        grid[number] = [_text(value) for value in row]
    _fill(grid, merged, request)
    return sheets.assembled(path, enumerate(grid, 1), request, None)


def _text(value: Any) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _fill(grid: list[list[Any]], merged: list[tuple[Cell, Cell]], request: Request) -> None:
    """A title, a heading or a remark that is merged sideways stays one cell."""
    inside = [(a, b) for a, b in merged if a[0] < len(grid) and a[1] < len(grid[0])]
    for (top, left), (bottom, _) in inside:
        for row in grid[top + 1 : bottom + 1]:
            if row[left] not in ("", grid[top][left]):  # pandas writes .ods ranges too long
                break
            row[left] = grid[top][left] if count_filled(row) else ""
    head = list(itertools.islice(((n, r) for n, r in enumerate(grid) if any(r)), HEADER_WITHIN))
    header = head[sheets.header_place(head, request)][0] if head and request.header else -1
    for (top, left), (bottom, right) in inside:
        for row in grid[max(top, header + 1) : bottom + 1]:
            if right > left and count_filled(row) > 1:
                row[left : right + 1] = [row[left]] * len(row[left : right + 1])


def _address(cell: Cell) -> str:
    letters, column = "", cell[1] + 1
    while column:
        column, last = divmod(column - 1, 26)
        letters = ascii_uppercase[last] + letters
    return f"{letters}{cell[0] + 1}"


def _outlines(path: Path, wanted: str | None) -> dict[str, Outline]:
    """Of the sheets that calamine will hold. It ends the process if one does not fit."""
    with zipfile.ZipFile(path) as archive:
        within(path, sum(m.file_size for m in archive.infolist()), sheets.MAX_BYTES, "bytes")
        if "content.xml" in archive.namelist():
            return _open_document(archive)
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        found = {}
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(
            ".//{*}sheet"
        ):
            if wanted in (None, name := sheet.get("name", "")):
                link = next(value for key, value in sheet.items() if key.endswith("}id"))
                member = str(PurePosixPath("xl", targets[link])).lstrip("/")
                found[name] = _worksheet(archive, member)
        return found


def _worksheet(archive: zipfile.ZipFile, member: str) -> Outline:
    outline, rest = Outline(), b""
    with archive.open(member) as file:
        while block := file.read(2**22):
            block, end, rest = (rest[-(2**16) :] + block).rpartition(b"row>")
            cells = FILLED_CELL.findall(block + end)
            outline.filled += len(cells)
            for letters, row in dict(cells).items():  # each column's lowest
                column = sum((letter - 64) * 26**i for i, letter in enumerate(letters[::-1]))
                outline.note((int(row) - 1, column - 1), 0)
    return outline


def _open_document(archive: zipfile.ZipFile) -> dict[str, Outline]:
    found, outline, top = {}, Outline(), 0
    with archive.open("content.xml") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{ODS}table":
                found[element.get(f"{ODS}name", "")], outline, top = outline, Outline(), 0
            elif element.tag == f"{ODS}table-row":
                height, left = _number(element, "rows-repeated"), 0
                for cell in element:
                    width = _number(cell, "columns-repeated")
                    if len(cell) or any(key.endswith("value-type") for key in cell.attrib):
                        outline.note((top + height - 1, left + width - 1), height * width)
                        down, across = (_number(cell, f"{s}-spanned") for s in ("rows", "columns"))
                        if down * across > 1:
                            outline.merged.append(
                                ((top, left), (top + down - 1, left + across - 1))
                            )
                    left += width
                top += height
                element.clear()
    return found


def _number(element: ElementTree.Element, what: str) -> int:
    return max(1, int(element.get(f"{ODS}number-{what}", 1)))
