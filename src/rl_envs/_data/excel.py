"""This module reads the records of an Excel workbook, with each cell as Excel shows it."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from rl_envs._data.sheets import HEADER_ROWS, Grid, IsHeader, Record, sheet_records

FIXED_DECIMALS_FORMAT = re.compile(r"[#,]*0\.(?P<decimals>0+)")  # such as 0.00 or #,##0.0


def excel_records(path: Path, sheet_name: str | None, is_header: IsHeader) -> Iterator[Record]:
    """Yields the records of the named sheet, or else of the one sheet that holds a table."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} cannot be read as an Excel workbook: {error}") from None
    try:
        sheet = workbook[_choose_sheet(path, workbook, sheet_name, is_header)]
        yield from sheet_records(partial(_read_grid, path, sheet), is_header)
    finally:
        workbook.close()


def _choose_sheet(path: Path, workbook: Any, sheet_name: str | None, is_header: IsHeader) -> str:
    names = [sheet.title for sheet in workbook.worksheets]
    if sheet_name:
        if sheet_name not in names:
            raise ValueError(f'{path} has no sheet "{sheet_name}". Its sheets are: {", ".join(names)}.')
        return sheet_name

    tables = [name for name in names if _has_header(_read_grid(path, workbook[name]), is_header)]
    if len(tables) > 1:
        raise ValueError(f'{path} has several tables: {", ".join(tables)}. Name one, as in subset = "{tables[0]}".')
    return tables[0] if tables else names[0]


def _has_header(grid: Grid, is_header: IsHeader) -> bool:
    return any(is_header(cells) for _, cells in islice(grid, HEADER_ROWS))


def _read_grid(path: Path, sheet: Any) -> Grid:
    sheet.reset_dimensions()  # some programs state them wrongly
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield f"{path}, row {number}", [_as_shown(cell) for cell in cells]


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format)
    return str(value)


def _format_number(value: float, number_format: str) -> str:
    """Applies the number formats that change what an answer means. Excel keeps 15 significant digits."""
    if set(number_format) == {"0"}:  # leading zeros, as in a postcode's 00000
        width = len(number_format)
        return f"{value:0{width}.15g}"
    fixed = FIXED_DECIMALS_FORMAT.fullmatch(number_format)
    if fixed:
        places = len(fixed["decimals"])
        return f"{value:.{places}f}"
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    return f"{value:.15g}"
