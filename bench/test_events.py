"""`read_events` on a generated CSV, against DuckDB's own scan and group-by."""

import subprocess
import sys

import pytest

from fastmb import read_events

duckdb = pytest.importorskip("duckdb")

GROUP_BY_SQL = """
    CREATE TEMP TABLE pairs AS SELECT user_id, item_id, event_type, count(*), max(timestamp)
    FROM read_csv(?, types={'user_id': 'VARCHAR', 'item_id': 'VARCHAR'}) GROUP BY ALL
"""
PEAK_MEMORY_SCRIPT = """
import sys, fastmb
from bench.timing import read_process_memory
fastmb.read_events(sys.argv[1])
print(read_process_memory("VmHWM"))
"""


def write_log(path, row_count, id_type):
    """Write a CSV in time order: about 20 events per user and 40 per item, both long-tailed."""

    def build_id_sql(id_count, salt):
        integer_sql = f"(pow(hash(i * 4 + {salt}) / 2^64, 2) * {id_count})::BIGINT"
        return f"md5({integer_sql}::VARCHAR)::UUID" if id_type == "UUID" else integer_sql

    behavior_sql = "CASE hash(i * 4) % 10 WHEN 0 THEN 'buy' WHEN 1 THEN 'cart' ELSE 'view' END"
    duckdb.sql(f"""
        SELECT {build_id_sql(row_count // 20, 1)} AS user_id,
            {build_id_sql(row_count // 40, 2)} AS item_id,
            {behavior_sql} AS event_type, 1700000000 + i // 10 AS timestamp
        FROM range({row_count}) AS numbers(i)
    """).write_csv(str(path))


@pytest.mark.parametrize("id_type", ["integer", "UUID"])
@pytest.mark.parametrize("row_count", [2_000_000, pytest.param(20_000_000, marks=pytest.mark.long)])
def test_read_events_csv_time(compare, tmp_path, row_count, id_type):
    path, pair_counts = tmp_path / "events.csv", set()
    write_log(path, row_count, id_type)

    def run_group_by():
        with duckdb.connect() as db:
            pair_counts.add(db.execute(GROUP_BY_SQL, [str(path)]).fetchall()[0][0])

    def run_read_events():
        pair_counts.add(sum(read_events(path).count_pairs().values()))

    peak_mb = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path])) / 1e6
    title = f"read_events, {row_count:,} rows, {id_type} ids (new process: {peak_mb:,.0f} MB peak)"
    compare(title, run_read_events, {"DuckDB scan and group-by": run_group_by}, rounds=3)
    assert len(pair_counts) == 1
    assert peak_mb < 2000
    path.unlink()
