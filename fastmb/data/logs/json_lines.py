"""Opens JSON Lines files and JSON arrays of records."""

from pathlib import Path
from typing import Any

from fastmb.data.logs.nested import describe_relation
from fastmb.data.logs.table import Table
from fastmb.data.logs.text import TextTable, get_file_parameters, iter_chunks, open_text
from fastmb.data.vocabulary import COLUMN_ALIASES, get_column_role


def open_json(db: Any, label: str, path: Path) -> Table | None:
    """Infer the keys of the UTF-8 JSON file at `path`. Return its table, or None if it is blank."""
    # Decode the entire file: DuckDB would silently drop a non-UTF-8 line as malformed JSON.
    first_characters = "".join([chunk.lstrip()[:1] for chunk in iter_chunks(open_text(path))])
    if not first_characters:
        return None
    is_array = first_characters[0] == "["
    with open_text(path) as file:
        is_indented = file.readline(100).strip() == "{"
    is_lines = not is_array and not is_indented
    format_sql = "'newline_delimited', ignore_errors=true" if is_lines else "'auto'"
    reader_sql = (
        f"read_json($path, compression=$compression, hive_partitioning=false, format={format_sql}"
    )
    parameters = get_file_parameters(path)
    for sample_size in (20_000, -1):  # -1 scans all rows, for keys absent from the sample
        query = f"FROM {reader_sql}, field_appearance_threshold=0, sample_size={sample_size})"
        schema = [row[:2] for row in db.execute(f"{query} LIMIT 0", parameters).description]
        is_flat = not any(sql_type.id in ("struct", "list") for _, sql_type in schema)
        if is_flat and COLUMN_ALIASES.keys() <= {get_column_role(name) for name, _ in schema}:
            break
    # Read every scalar as VARCHAR, so that later values of another type are not lost.
    parameters["columns"] = {name: str(_to_text_type(db, sql_type)) for name, sql_type in schema}
    relation = f"{reader_sql}, columns=$columns)"
    table = Table(label, None, [], [], relation, parameters)
    if is_lines:
        table = TextTable(label, None, [], [], relation, parameters, path)
    describe_relation(db, table, schema)
    if is_lines and table.names == ["json"]:  # DuckDB's name for values that are not records
        raise ValueError(f"{label} is not JSON Lines, with one record on each line")
    table.types = [
        "JSON_NUMBER" if sql_type.endswith(("INT", "DOUBLE")) else "VARCHAR"
        for sql_type in table.types
    ]
    table.has_optional_columns = True
    return table


def _to_text_type(db: Any, sql_type: Any) -> Any:
    if sql_type.id == "struct":
        return db.struct_type({key: _to_text_type(db, child) for key, child in sql_type.children})
    if sql_type.id == "list":
        return db.list_type(_to_text_type(db, sql_type.children[0][1]))
    return db.sqltype("VARCHAR")
