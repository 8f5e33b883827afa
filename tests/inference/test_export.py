import contextlib
import csv
import itertools
import uuid

import numpy as np
import pandas as pd
import pytest

from fastmb.data import database
from fastmb.inference import export
from fastmb.storage.csv_escaping import unescape_id


def test_export_frames_csv_escaping_is_reversible(tmp_path):
    ids = ["".join(c) for n in (1, 2, 3, 4) for c in itertools.product("'=+-@ \t1.a", repeat=n)]
    frame = pd.DataFrame({"user": ids, "item": ids}, dtype=object)
    counts = export.export_frames([frame], path := tmp_path / "ids.csv")
    with path.open(newline="") as file:
        cells = [row["user"] for row in csv.DictReader(file)]
    assert list(map(unescape_id, cells)) == ids
    written = dict(zip(ids, cells, strict=True))
    assert counts == (len(ids), sum(key != cell for key, cell in written.items()))
    assert all(written[key] == key for key in ("-1", "+11", "-1.1", "a=1", "'a"))
    assert all(written[key] == f"'{key}" for key in ("=a", "'=a", " =1", "-1+1", "@a", "\ta", "-a"))


def test_export_frames_short_frames_are_merged_in_order(tmp_path):
    frames = [pd.DataFrame({"v0": np.arange(i, i + 4096)}) for i in range(0, 9 * 4096, 4096)]
    assert list(map(len, export._merge_short_frames(frames))) == [2**14, 2**14, 4096]
    export.export_frames(frames, path := tmp_path / "vectors.parquet")
    assert pd.read_parquet(path).v0.tolist() == list(range(9 * 4096))


@pytest.mark.parametrize(
    ("other_id", "expected"),
    [("new", "new"), (7.5, "7.5"), (b"ab", "ab"), (uuid.UUID(int=1), str(uuid.UUID(int=1)))],
)
def test_export_frames_one_id_of_another_type_is_preserved(tmp_path, other_id, expected):
    ids = list(range(20_000))
    frame = pd.DataFrame({"user": [*ids[:1237], other_id, *ids[1237:]]}, dtype=object)
    export.export_frames([frame], path := tmp_path / "ids.csv")
    texts = list(map(str, ids))
    assert path.read_text().split() == ["user", *texts[:1237], expected, *texts[1237:]]


def test_export_frames_wide_result_above_memory_limit_is_written(tmp_path, monkeypatch):
    connect = database.connect

    @contextlib.contextmanager
    def connect_with_low_limit():
        with connect() as connection:
            yield connection.execute("SET threads = 1; SET memory_limit = '50MB'")

    monkeypatch.setattr(database, "connect", connect_with_low_limit)
    monkeypatch.setattr(export, "_MAX_ROW_GROUP_VALUES", 2**19)
    vectors = np.random.default_rng(0).random((2**17, 128), np.float32)
    frames = (pd.DataFrame(chunk).add_prefix("v") for chunk in np.split(vectors, 16))
    export.export_frames(frames, path := tmp_path / "vectors.parquet")
    assert np.array_equal(pd.read_parquet(path).to_numpy(), vectors)
