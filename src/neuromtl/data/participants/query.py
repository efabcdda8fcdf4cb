"""``data.query``: a condition on a table's rows, in pandas' syntax but limited to comparisons."""

import ast
import re
import unicodedata

import numpy as np
import pandas as pd

from neuromtl.data.participants.tables import CODE_SUFFIX, Table, parse_cell
from neuromtl.errors import InputError

# pandas would also follow attributes and make calls. A run's config holds its query, and opening someone
# else's run must not run their code.
ALLOWED_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Compare, ast.cmpop),
    *(ast.BoolOp, ast.boolop, ast.UnaryOp, ast.unaryop, ast.BinOp, ast.BitAnd, ast.BitOr),
)
UNSELECTED_REASON = "not selected by data.query"
SYNTAX_HINT = (
    "Compare columns with values, as in Age > 5 and Group in ['a', 'b'], with backticks around a name that has spaces."
)


def select_query_rows(table: Table, query: str | None) -> np.ndarray:
    """Return the row mask of ``query``, all true if None. Raise InputError if it is invalid or matches no row."""
    selected = evaluate_query(table, query) if query else np.ones(len(table.frame), bool)
    if not selected.any():
        raise InputError(f"data.query={query!r} selects no row of {table.title}. Check its values.")
    return selected


def evaluate_query(table: Table, query: str, key: str = "data.query") -> np.ndarray:
    """Return the mask of the rows that match ``query``. If it is invalid, raise InputError naming config ``key``."""
    try:
        expression, columns, literals = _parse_query(query, table)
        _reject_code_comparisons(expression, columns, table)
        frame = pd.DataFrame({name: _parse_column(table, column) for name, column in columns.items()})
        mask = frame.eval(expression, engine="python", resolvers=[literals])
        if not isinstance(mask, pd.Series) or mask.dtype != bool:
            raise ValueError("the result is not true or false for each row")
    except (SyntaxError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot apply {key}={query!r}: {str(error).rstrip('.')}. {SYNTAX_HINT}") from None
    return mask.to_numpy()


def list_query_columns(query: str, table: Table) -> list[str]:
    """Return the columns that ``query`` names, or none if it is invalid; evaluating it reports the error."""
    try:
        return list(_parse_query(query, table)[1].values())
    except (SyntaxError, ValueError):
        return []


def _parse_query(query: str, table: Table) -> tuple[str, dict[str, str], dict[str, str]]:
    """Return ``query`` without backticks, and mappings from its identifiers to columns and to string literals.

    An identifier is a string literal if it names no column and is a value of a column that the query names.
    """
    quoted: dict[str, str] = {}

    def create_alias(match: re.Match[str]) -> str:
        name = f"quoted_column_{len(quoted)}"
        quoted[name] = match[1]
        return name

    expression = re.sub(r"`([^`]*)`", create_alias, unicodedata.normalize("NFC", query)).strip()
    nodes = list(ast.walk(ast.parse(expression, mode="eval")))
    if not all(isinstance(node, ALLOWED_NODES) for node in nodes):
        raise ValueError("only comparisons are allowed, not arithmetic, calls or attributes")
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)})
    identifiers = {name: quoted.get(name, name) for name in names}
    cells = {cell for column in identifiers.values() if table.has_column(column) for cell in table.get_cells(column)}
    literals = {name: text for name, text in identifiers.items() if text in cells and not table.has_column(text)}
    return expression, {name: column for name, column in identifiers.items() if name not in literals}, literals


def _reject_code_comparisons(expression: str, columns: dict[str, str], table: Table) -> None:
    """Raise ValueError if a column of value labels is compared with a number, where ``!=`` would match every row."""
    for node in ast.walk(ast.parse(expression, mode="eval")):
        parts = list(ast.walk(node)) if isinstance(node, ast.Compare) else []
        if any(isinstance(part, ast.Constant) and not isinstance(part.value, str) for part in parts):
            for column in (columns.get(part.id) for part in parts if isinstance(part, ast.Name)):
                if column and table.has_column(column + CODE_SUFFIX) and _parse_column(table, column).dtype != float:
                    raise ValueError(f"{column} holds text labels, and its numeric codes are in {column}{CODE_SUFFIX}")


def _parse_column(table: Table, column: str) -> pd.Series:
    cells = table.get_cells(column)
    if any(isinstance(parse_cell(cell), str) for cell in cells):
        return pd.Series(cells)
    return pd.Series(table.parse_numbers(column))
