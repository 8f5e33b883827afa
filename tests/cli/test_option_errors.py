"""An `OptionError` names parameters in Python and flags on the command line."""

import pickle
import sys

import pytest

from fastmb import cli, read_events
from fastmb.cli.options import format_flag
from fastmb.errors import MemoryLimitError, OptionError


def run_failing_command(monkeypatch, capsys, *args):
    monkeypatch.delenv("FASTMB_TRACEBACK", raising=False)
    monkeypatch.setattr(sys, "argv", ["fastmb", *args])
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert exit_info.value.code == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "options", "expected_parameters", "expected_flags"),
    [
        (b"user,item,time\n1,2,soon\n", {}, ["time_format", "time"], "with --time none"),
        (b"user,item\n1,2\n", {"funnel": "buy"}, ["behavior", "funnel"], "with --behavior"),
        (b"user,item\n1,2\n", {"since": "2026-01-01"}, ["time", "since"], "omit --since"),
        (b"user,item,User\n1,2,3\n", {}, ["user"], "Set --user to"),
        (b"1,2\n3,4\n", {}, ["user", "item", "behavior", "time"], "--user, --item, --behavior"),
        (b"user,item,event\n1,2,a\n1,2,b\n", {}, ["funnel", "behavior"], "Set --funnel to"),
        (b"user,item\n1,\xe9\n", {}, ["encoding"], "set --encoding to"),
        (b"user,item,time\n1,2,01/02/2024\n", {}, ["time_format"], "set --time-format to"),
    ],
)
def test_reader_error_names_parameters_in_python_and_flags_in_cli(
    tmp_path, monkeypatch, capsys, content, options, expected_parameters, expected_flags
):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.csv").write_bytes(content)
    with pytest.raises(OptionError) as error_info:
        read_events("events.csv", **options)
    assert error_info.value.parameters == expected_parameters
    assert all(f"`{name}" in str(error_info.value) for name in expected_parameters)
    assert "--" not in str(error_info.value)

    flags = [f"--{name}={value}" for name, value in options.items()]
    stderr = run_failing_command(monkeypatch, capsys, "train", "events.csv", "-o", "m", *flags)
    assert expected_flags in stderr
    assert all(format_flag(name) in stderr for name in expected_parameters)
    assert "`" not in stderr


def test_memory_limit_error_names_parameters_in_python_and_flags_in_cli(monkeypatch, capsys):
    error = MemoryLimitError("the fit needs 9 GB", "lower `dim`, or set `min_user_events`")

    def raise_error(**_):
        raise error

    assert isinstance(error, MemoryError)
    assert str(error) == "the fit needs 9 GB; lower `dim`, or set `min_user_events`"
    monkeypatch.setattr(cli, "app", raise_error)
    expected = "error: the fit needs 9 GB; lower --dim, or set --min-user-events\n"
    assert run_failing_command(monkeypatch, capsys) == expected


def test_format_message_preserves_backticks_in_description():
    error = OptionError("columns:\n  0: `dim`", "Set `user`.")
    assert error.format_message(format_flag) == "columns:\n  0: `dim`\nSet --user."


@pytest.mark.parametrize(
    ("parameter", "value", "expected"),
    [
        ("time_format", None, "--time-format"),
        ("time", "False", "--time none"),
        ("header", "False", "--no-header"),
        ("header", "True", "--header"),
        ("dim", "8", "--dim 8"),
    ],
)
def test_format_flag_converts_python_argument(parameter, value, expected):
    assert format_flag(parameter, value) == expected


@pytest.mark.parametrize("error_type", [OptionError, MemoryLimitError])
def test_option_error_pickle_round_trip_preserves_message(error_type):
    restored = pickle.loads(pickle.dumps(error_type("too large", "lower `dim`")))
    assert (type(restored), str(restored)) == (error_type, "too large; lower `dim`")
