"""The DuckDB connection that reads logs and writes results."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def connect() -> Iterator[Any]:
    """Yield an in-memory connection in UTC, with a memory limit and no extension loading."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="fastmb-") as temp_directory:
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": temp_directory,
        }
        with duckdb.connect(config=config) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            db.execute("SET streaming_buffer_size = '32MB'")
            # Each thread allocates its own buffers, so the limit scales with num_threads.
            (num_threads,) = db.execute("SELECT current_setting('threads')").fetchall()[0]
            db.execute("SET memory_limit = ?", [f"{max(500, 200 * num_threads)}MB"])
            yield db
