"""Reader of SPSS and Stata data files."""

from dataclasses import replace
from pathlib import Path

from neuromtl.data.readers.cells import Sheet, check_shape, convert_frame, format_cell, translate_table_errors
from neuromtl.data.readers.limits import MAX_SUBJECTS
from neuromtl.data.readers.registry import TABLE_READERS


@TABLE_READERS.register(".sav", ".zsav", ".dta")
def read_statistics_file(path: Path, sheet: object) -> list[Sheet]:
    """Return an SPSS or Stata table as one Sheet with its value labels. Declared missing values become blank."""
    import pyreadstat

    is_stata = path.suffix.casefold() == ".dta"
    read = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    with translate_table_errors(path, "a Stata file" if is_stata else "an SPSS file"):
        metadata = read(path, metadataonly=True)[1]
        check_shape(path, metadata.number_rows or 0, metadata.number_columns or 0)
        # Some programs do not state the number of rows.
        frame, metadata = read(path, row_limit=MAX_SUBJECTS + 1)
        float32_dtypes = {name: "float32" for name, kind in metadata.readstat_variable_types.items() if kind == "float"}
        labels = {}
        for name, code_labels in metadata.variable_value_labels.items():
            labels[name] = {format_cell(code): label for code, label in code_labels.items()}
        return [replace(convert_frame(path, frame.astype(float32_dtypes)), value_labels=labels)]
