"""Describes a typed relation as scalar columns, one for each field of its structs and lists."""

from collections.abc import Iterator
from typing import Any

from fastmb.data.logs.table import SAMPLE_ROWS, Field, Table, sample_columns
from fastmb.data.vocabulary import get_column_alias, get_column_role, normalize_name

PRODUCT_LIST_NAMES = ("products", "items", "lineitems")
Leaf = tuple[str, str, Field]  # name, type and definition


def describe_relation(db: Any, table: Table, schema: list[tuple[str, Any]]) -> Table:
    """Fill in the columns and the sample of `table`, from its relation's names and types.

    The names of nested columns are paths, such as `properties.products[].sku`.
    """
    table.relation += f" AS source({', '.join(f'r{i}' for i in range(len(schema)))})"
    leaves = [
        leaf
        for i, (name, sql_type) in enumerate(schema)
        for leaf in _iter_leaves(name, sql_type, Field(f"r{i}"), f"e{i}")
    ]
    leaves = [_merge_product_list(leaf, leaves) for leaf in leaves]
    table.names, table.types = [leaf[0] for leaf in leaves], [leaf[1] for leaf in leaves]
    table.fields = {i: leaf[2] for i, leaf in enumerate(leaves)}
    table.sample = [[] for _ in leaves]
    for indices in table.group_by_list(table.fields):
        query = f"SELECT {', '.join(f'c{i}::VARCHAR' for i in indices)} FROM events"
        rows = table.run_query(db, f"{query} LIMIT {SAMPLE_ROWS}", lambda c: c.fetchall())
        table.is_sample_complete &= len(rows) < SAMPLE_ROWS
        for i, values in zip(indices, sample_columns(rows, len(indices)), strict=True):
            table.sample[i] = values
    return table


def _iter_leaves(name: str, sql_type: Any, field: Field, alias: str) -> Iterator[Leaf]:
    if sql_type.id == "struct":
        for k, (key, child_type) in enumerate(sql_type.children, 1):
            child = field._replace(sql=f"struct_extract_at({field.sql}, {k})")
            yield from _iter_leaves(f"{name}.{key}", child_type, child, f"{alias}_{k}")
    elif sql_type.id in ("list", "array"):
        element = Field(alias, (*field.lists, (alias, f"({field.sql})[:]")))
        yield from _iter_leaves(f"{name}[]", sql_type.children[0][1], element, f"{alias}_0")
    else:
        yield name, "VARCHAR" if sql_type.id == "enum" else str(sql_type), field


def _merge_product_list(leaf: Leaf, leaves: list[Leaf]) -> Leaf:
    """Complete an item column from a sibling list of products, where the column is NULL.

    Segment, for one, writes `product_id` for a view and `products[].product_id` for an order.
    """
    name, sql_type, field = leaf
    if get_column_role(name) != "item":
        return leaf
    prefix = name.removesuffix(name.rpartition(".")[2])
    for other_name, other_type, other in leaves:
        if (
            other_name.startswith(prefix)
            and len(other.lists) == len(field.lists) + 1
            and normalize_name(other_name[len(prefix) :].partition("[]")[0]) in PRODUCT_LIST_NAMES
            and get_column_alias(other_name) == get_column_alias(name)
        ):
            alias, values = other.lists[-1]
            lists = (*field.lists, (f"{alias}_item", f"if({field.sql} IS NULL, {values}, NULL)"))
            sql_type, cast = (sql_type, "") if sql_type == other_type else ("VARCHAR", "::VARCHAR")
            sql = f"coalesce({field.sql}{cast}, {other.sql.replace(alias, f'{alias}_item')}{cast})"
            return name, sql_type, Field(sql, lists)
    return leaf
