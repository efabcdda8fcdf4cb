"""Reader of Parquet tables."""

from pathlib import Path

from neuromtl.data.readers.cells import FEWER_COLUMNS_REMEDY, Sheet, check_shape, convert_frame, translate_table_errors
from neuromtl.data.readers.limits import MAX_TEXT_BYTES, check_bytes
from neuromtl.data.readers.registry import TABLE_READERS


@TABLE_READERS.register(".parquet", ".pq")
def read_parquet(path: Path, sheet: object) -> list[Sheet]:
    """Return the table in ``path`` as one Sheet; ``sheet`` is ignored. A named pandas index becomes a column."""
    from pyarrow.parquet import ParquetFile

    with translate_table_errors(path, "Parquet"), ParquetFile(path) as file:
        metadata = file.metadata
        check_shape(path, metadata.num_rows, metadata.num_columns)
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        check_bytes(path, size, MAX_TEXT_BYTES, FEWER_COLUMNS_REMEDY)
        # Without integer_object_nulls, a column with a null becomes float, and long IDs lose digits.
        frame = file.read().to_pandas(integer_object_nulls=True)
        has_named_index = any(name and name not in frame for name in frame.index.names)
        return [convert_frame(path, frame.reset_index(drop=not has_named_index))]
