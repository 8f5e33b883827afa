import pytest

from fastmb import read_split
from tests.factories import to_event_tuples


def write_split_files(path, **files):
    for name, text in files.items():
        (path / f"{name}.txt").write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "files",
    [
        {"view": "0 5 7 7\n3 7\n", "cart": "3 7\n", "train": "0 5\n3\n", "test": "3 9\n"},
        {"pv": "\ufeff0\t7\t5\r\n\r\n3\t7 \r\n", "cart": "3 7", "train": "0 5", "test": "3\t9"},
        {"click": "3 7\n0 5\n0 7\n", "cart": "3 7\n", "buy": "0 5\n", "test": "3 9\n"},
    ],
)
def test_read_split_parses_file_layouts(tmp_path, files):
    train, test = read_split(write_split_files(tmp_path, **files))
    assert train.behaviors == ("view", "cart", "buy")
    assert to_event_tuples(train) == [
        (0, 5, "buy"),
        (0, 5, "view"),
        (0, 7, "view"),
        (3, 7, "cart"),
        (3, 7, "view"),
    ]
    assert to_event_tuples(test) == [(3, 9, "buy")]
    assert train["view"].toarray().tolist() == [[1, 1, 0], [0, 1, 0]]
    assert train.time_range is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train": "0 1\n"}, "test.txt"),
        ({"train": "0 1\n0 x\n", "test": "0 2"}, "line 2"),
        ({"train": "0 1 5\n0 2 4\n", "test": "0 3"}, "ratings"),
        ({"pv": "0 1", "view": "0 1", "train": "0 1", "test": "0 2"}, "keep one"),
    ],
)
def test_read_split_invalid_directory_error_names_cause(tmp_path, files, message):
    with pytest.raises((ValueError, OSError), match=message):
        read_split(write_split_files(tmp_path, **files))
