"""Reader of Excel and OpenDocument spreadsheets."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from neuromtl.data.readers.cells import BYTES_PER_CELL, FEWER_COLUMNS_REMEDY, Sheet, format_cell, translate_table_errors
from neuromtl.data.readers.limits import MAX_TEXT_BYTES, check_bytes
from neuromtl.data.readers.registry import TABLE_READERS
from neuromtl.errors import InputError


@TABLE_READERS.register(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
def read_workbook(path: Path, sheet: str | Sequence[str] | None) -> list[Sheet]:
    """Return the worksheets named ``sheet`` as text, or the only non-empty one. InputError if that is ambiguous."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    requested_names = [sheet] if isinstance(sheet, str) else list(dict.fromkeys(sheet or ()))
    with translate_table_errors(path, "a spreadsheet"), path.open("rb") as file:
        if zipfile.is_zipfile(file):
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            check_bytes(path, size, MAX_TEXT_BYTES, FEWER_COLUMNS_REMEDY)
        file.seek(0)
        # Given a file object, calamine detects the format from the content, so it reads an xlsx named .xls.
        workbook = CalamineWorkbook.from_filelike(file)
        grids = {
            metadata.name: grid
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible or metadata.name in requested_names
            if (grid := workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)).end
        }
        selected_names = [name for name in requested_names if name in grids]
        table_names = [name for name, grid in grids.items() if min(grid.width, grid.height) > 1]
        notes = []
        if len(grids) > 1 and len(table_names) == 1 and not requested_names:
            grids = {table_names[0]: grids[table_names[0]]}
            notes.append(f"{path}: reading {table_names[0]}, the only sheet with several rows and columns.")
        if len(grids) > 1 and (not requested_names or selected_names != requested_names):
            raise InputError(
                f"{path} has several sheets. Set data.sheet to one of: {', '.join(grids)}. A list, as in "
                f"'data.sheet=[{','.join(list(grids)[:2])}]', reads them as one table, with their names in a "
                "column called sheet."
            )
        sheets = []
        for name in selected_names or grids:
            last_row, last_column = grids[name].end or (0, 0)
            check_bytes(path, BYTES_PER_CELL * (last_row + 1) * (last_column + 1), MAX_TEXT_BYTES, FEWER_COLUMNS_REMEDY)
            cells = grids[name].to_python(skip_empty_area=False)
            rows = {number: list(map(format_cell, row)) for number, row in enumerate(cells, 1)}
            location = f"{path}, sheet {name}, line" if len(grids) > 1 else f"{path}, line"
            listed_name = name if selected_names and not isinstance(sheet, str) else None
            sheets.append(Sheet(rows, location, name=listed_name, notes=tuple(notes)))
    return sheets or [Sheet({}, f"{path}, line")]
