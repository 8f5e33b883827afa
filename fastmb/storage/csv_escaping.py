"""The reversible escaping of ids that a spreadsheet would evaluate as formulas.

An id is escaped with one leading apostrophe if, after any apostrophes of its own, it starts like a
formula and is not a signed number. So `=x` becomes `'=x`, and `'=x` becomes `''=x`.
"""

import re

# Both patterns must have the same meaning in Python's re and in DuckDB's RE2.
_FORMULA_PREFIX = r"^'*([\t\r]|[ \t\n\f\r]*[=+@-])"
_SIGNED_NUMBER = r"'*[+-][0-9]+(\.[0-9]+)?"


def build_needs_escape_sql(column: str) -> str:
    """Return a SQL predicate: the VARCHAR expression `column` requires a leading apostrophe."""
    formula, number = (pattern.replace("'", "''") for pattern in (_FORMULA_PREFIX, _SIGNED_NUMBER))
    return f"regexp_matches({column}, '{formula}') AND NOT regexp_full_match({column}, '{number}')"


def unescape_id(cell: str) -> str:
    """Return the id that CSV export writes as `cell`."""
    is_escaped = (
        cell.startswith("'")
        and re.match(_FORMULA_PREFIX, cell)
        and not re.fullmatch(_SIGNED_NUMBER, cell)
    )
    return cell[1:] if is_escaped else cell
