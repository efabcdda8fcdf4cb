from pathlib import Path

import numpy as np
import pytest

from neuromtl.data.readers.blocks import read_text_block
from neuromtl.data.readers.text import parse_numbers
from neuromtl.errors import InputError

PATH = Path("scan.txt")


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("é\t1\t-2.5\t\r\n\r\nright lobe\t 3 \t4e1", "\t"),
        ("é,1,\t-2.5\n\n,3 , 4e1\n", ","),
        ("  é \t1   -2.5 \r\n \nb\t3 4e1\n", None),
    ],
)
def test_white_space_and_skipped_names_do_not_move_a_number(text, separator):
    assert parse_numbers(PATH, text, separator, skip_columns=1).tolist() == [[1, -2.5], [3, 40]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("head\né,1,2\n\nb,3\nc,4,5,6\n", "line 4: 2 values where 3"),
        ("head\né,1,2\n\nb,3,4 5\n", "line 4, column 3: '4 5' is not"),
        ("head\né,1,2\n\nb,,4\n", "line 4, column 2: '' is not"),
    ],
)
def test_a_parse_error_gives_its_location(text, message):
    with pytest.raises(InputError, match=message):
        parse_numbers(PATH, text, ",", skip_lines=1, skip_columns=1)


@pytest.mark.parametrize("column", range(3))
def test_a_blank_cell_is_missing(tmp_path, column):
    rows = [["0.5", "0.25", "0.75"] for _ in range(6)]
    rows[1][column] = ""
    (path := tmp_path / "scan.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    assert np.argwhere(np.isnan(read_text_block(path).values)).tolist() == [[1, column]]


def test_a_line_of_only_a_quotation_mark_is_refused(tmp_path):
    (path := tmp_path / "scan.tsv").write_text('0.5 0.25\n0.1 0.3\n"\n0.7 0.2\n')
    with pytest.raises(InputError, match="line 3"):
        read_text_block(path)
