import contextlib
import os
from pathlib import Path

import duckdb
import pytest

from fastmb import cli
from fastmb.cli.id_lists import merge_id_lists, parse_id_lists
from fastmb.data import database
from tests.factories import make_interactions, make_recommender

USER_IDS = ["'=x", "+49", "-Nx", "=x", "u1"]


def read_ids(flag, *values):
    return merge_id_lists(parse_id_lists(flag, list(map(str, values))))


def run_recommend(*args):
    cli.app(["recommend", "model", *args], standalone_mode=False)


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = make_interactions([*((user, "a", "buy") for user in USER_IDS), ("u1", "b", "view")])
    make_recommender(data, [[1.0]] * len(USER_IDS), [[1.0], [2.0]]).save("model")
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        "007\n\n=1+1\n",
        "\ufeffUser ID\r\n007\r\n=1+1\r\n",
        "name\tuser_id\nx\t007\ny\t=1+1\n",
        "user;name\n007;x\n=1+1;y\n",
        "user,item,rank\n007,a,1\n'=1+1,a,1\n",
        "customer,customer_id\nx,007\ny,=1+1\n",
        "user_id,visitor_id\n,007\n,=1+1\n",
    ],
)
def test_parse_id_lists_reads_file_layouts(tmp_path, content):
    (path := tmp_path / "ids").write_text(content, encoding="utf-8")
    assert read_ids("--users", path) == ["007", "=1+1"]


def test_parse_id_lists_concatenates_repeated_flags():
    assert read_ids("--items", "a, b", "c\nd", '"e,f"') == ["a", "b", "c", "d", "e,f"]


def test_parse_id_lists_reads_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "w") as pipe:
        pipe.write("a\nb\n")
    with open(read_descriptor):
        assert read_ids("--block", f"/dev/fd/{read_descriptor}") == ["a", "b"]


def test_parse_id_lists_user_and_item_columns_give_frame(tmp_path):
    (path := tmp_path / "pairs").write_text("product,product_id,customer_id\nhat,007,'=x\n")
    frame = read_ids("--block", path, path)
    assert list(frame.to_dict("list").items()) == [("user", ["=x"] * 2), ("item", ["007"] * 2)]
    with pytest.raises(ValueError, match="cannot combine"):
        read_ids("--block", path, "a")


def test_parse_id_lists_header_only_block_file_is_empty(tmp_path):
    (path := tmp_path / "ids").write_text("item_id\n")
    assert read_ids("--block", path) == []


@pytest.mark.parametrize(
    ("args", "content", "message"),
    [
        ("--block lists/sold_out", "", "no such file"),
        ("--block a --block sold_out", "", "no such file"),
        ("--users lists/members", "", "no such file"),
        ("--block ids", "x\ny\n", "none of its 2 item ids"),
        ("--users ids", "x\n", "none of its 1 user ids"),
        ("--block ids", "user,item\nx,b\n", "none of its 1 user ids"),
        ("--block ids", "user,item\n,b\n", "no user or no item"),
        ("--block ids", "name,item\nhat, red,b\n", "more fields"),
        ("--block ids", "item,item\na,b\n", "exactly one column"),
        ("--block ids", "name,item\nhat,\n", "column is empty"),
        ("--block ids", "user_id\nb\n", "column named item_id"),
        ("--block ids", "", "no item ids"),
        ("--allow ids", "item_id\n", "no item ids"),
        ("--users ids", "\n", "no user ids"),
        ("--allow b --block b", "", "no item is eligible"),
    ],
)
def test_recommend_command_invalid_list_preserves_output(model_directory, args, content, message):
    Path("ids").write_text(content)
    Path("output.csv").write_text("old")
    with pytest.raises(ValueError, match=message):
        run_recommend("-o", "output.csv", *args.split())
    assert Path("output.csv").read_text() == "old"


def test_recommend_command_csv_output_reads_back_to_same_ids(model_directory, capsys):
    Path("model").chmod(0o600)
    run_recommend("-o", "output.csv")
    assert "Escaped 3 ids" in capsys.readouterr().err
    assert read_ids("--users", "output.csv") == USER_IDS
    assert Path("output.csv").stat().st_mode & 0o777 == 0o600


def test_recommend_command_database_write_error_raises_os_error(model_directory, monkeypatch):
    class FullDiskConnection:
        def register(self, name, frame):
            raise duckdb.IOException("No space left on device")

    monkeypatch.setattr(database, "connect", lambda: contextlib.nullcontext(FullDiskConnection()))
    with pytest.raises(OSError, match=r"cannot write output\.csv: No space left"):
        run_recommend("-o", "output.csv")
    assert os.listdir() == ["model"]
