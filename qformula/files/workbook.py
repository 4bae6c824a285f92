"""Excel workbooks: .xlsx and .xlsm through openpyxl, and .xls through xlrd."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qformula import limits
from qformula.errors import DataError, listing, require_choice
from qformula.files.cells import Source
from qformula.files.layout import Layout, filled
from qformula.files.text import parsing
from qformula.optional import need


@dataclass(frozen=True)
class _Sheet:
    rows: list[list[Any]]
    merged: Iterable[tuple[int, int, int]]  # first row, the row after the last, and column, from 0
    visible: bool
    uncomputed: str | None = None  # a formula whose value was never saved


def read_xlsx(path: Path, sheet: Any = None, footer: int | None = None) -> Source:
    library = need("openpyxl", "Reading an Excel file")
    with parsing("Excel"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and the like
        contents = io.BytesIO(path.read_bytes())  # by name, openpyxl goes by the extension
        with zipfile.ZipFile(contents) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise DataError("This is not an .xlsx workbook. Unzip it, or save it as .xlsx.")
            if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
                raise DataError(
                    f"This workbook unpacks to over {limits.WORKBOOK_BYTES:,} bytes, which is the"
                    " limit. Save the sheet as CSV."
                )
            # Programs that cannot compute formulas save 0 for each, and ask Excel to recompute.
            stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        values, formulas = (
            library.load_workbook(contents, read_only=True, data_only=saved, keep_links=False)
            for saved in (True, False)
        )
        sheets = {
            name: _xlsx_sheet(library, values[name], formulas[name], stale)
            for name in _wanted(sheet, [page.title for page in values.worksheets])
        }
    return _table(sheets, footer)


def _xlsx_sheet(library: Any, values: Any, formulas: Any, stale: bool) -> _Sheet:
    for page in (values, formulas):
        page.reset_dimensions()  # some programs understate them, which would lose rows
    # Read a row at a time, as it must be to fit in memory, openpyxl does not report merged cells.
    with values._get_source() as source:
        xml = source.read()
    spans = re.findall(rb'mergeCell ref="([A-Z0-9:]+)"', xml)
    bounds = [library.utils.range_boundaries(span.decode()) for span in spans]
    rows, unsaved = [], set[str]()
    has_formulas = re.search(rb"<(\w+:)?f[ >]", xml)
    for cells in values.iter_rows():
        rows.append([_shown(cell.value, cell.number_format) for cell in cells])
        while rows[-1] and rows[-1][-1] == "":
            rows[-1].pop()
        if has_formulas:
            unsaved.update(
                cell.coordinate
                for cell in cells
                if cell is not library.cell.read_only.EMPTY_CELL
                and cell.data_type == "n"
                and (cell.value is None or (stale and cell.value == 0))
            )
    written = (cell for cells in (formulas.iter_rows() if unsaved else ()) for cell in cells)
    lost = (c.coordinate for c in written if c.data_type == "f" and c.coordinate in unsaved)
    merged = [(top - 1, bottom, left - 1) for left, top, _, bottom in bounds]
    return _Sheet(rows, merged, values.sheet_state == "visible", next(lost, None))


def read_xls(path: Path, sheet: Any = None, footer: int | None = None) -> Source:
    library = need("xlrd", "Reading an .xls file")
    with parsing("Excel"):
        book = library.open_workbook(
            file_contents=path.read_bytes(), formatting_info=True, logfile=io.StringIO()
        )
        sheets = {}
        for page in map(book.sheet_by_name, _wanted(sheet, book.sheet_names())):
            rows = [[_xls_cell(library, book, cell) for cell in row] for row in page.get_rows()]
            merged = [span[:3] for span in page.merged_cells]
            sheets[page.name] = _Sheet(rows, merged, page.visibility == 0)
    return _table(sheets, footer)


def _xls_cell(library: Any, book: Any, cell: Any) -> Any:
    if cell.ctype == library.XL_CELL_DATE:
        return library.xldate_as_datetime(cell.value, book.datemode)
    if cell.ctype == library.XL_CELL_ERROR:
        return library.error_text_from_code[cell.value]
    style = book.format_map.get(book.xf_list[cell.xf_index].format_key)
    value = bool(cell.value) if cell.ctype == library.XL_CELL_BOOLEAN else cell.value
    return _shown(value, style and style.format_str)


def _shown(value: Any, number_format: str | None) -> Any:
    """A cell's value, or its text where that is what people see: TRUE, or 7 formatted as 007."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value % 1 == 0:
        padded = number_format and len(number_format) > 1 and not number_format.strip("0")
        return str(int(value)).zfill(len(str(number_format))) if padded else int(value)
    return value


def _wanted(sheet: Any, names: list[str]) -> list[str]:
    if sheet is None:
        return names
    require_choice("sheet", str(sheet), names)
    return [str(sheet)]


def _table(sheets: dict[str, _Sheet], footer: int | None) -> Source:
    """The one sheet that holds a table. Hidden sheets and columns of notes are no rivals."""
    used = [name for name, sheet in sheets.items() if any(map(filled, sheet.rows))]
    shown = [name for name in used if sheets[name].visible] or used or list(sheets)[:1]
    tables = [name for name in shown if sum(filled(row) > 1 for row in sheets[name].rows) > 1]
    if len(candidates := tables or shown) != 1:
        raise DataError(
            f"The workbook has {len(candidates)} sheets that could be the data:"
            f" {listing(candidates, 20)}. Name one with the sheet option."
        )
    sheet = sheets[candidates[0]]
    if sheet.uncomputed:
        raise DataError(
            f"The formula in cell {sheet.uncomputed} has no saved value. Open the workbook in Excel"
            " or LibreOffice, recalculate it and save it."
        )
    rows, width = sheet.rows, max(map(len, sheet.rows), default=0)
    for top, end, column in sheet.merged:  # a value merged down a column is each row's
        for above in rows[top : top + 1]:
            for row in rows[top + 1 : end] if column < len(above) else ():
                row.extend([""] * (column + 1 - len(row)))
                row[column] = above[column]
    padded = ((i, row + [""] * (width - len(row))) for i, row in enumerate(rows, 1) if row)
    layout = Layout(padded, "Row", footer)
    columns = list(zip(*layout.body(), strict=True))
    return Source(layout.named(columns), layout.unit, layout.numbers, provenance=layout.provenance)
