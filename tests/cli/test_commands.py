import json
import sys
from typing import NamedTuple

import pandas as pd
import pytest

from fastmb import Recommender, cli
from fastmb.data import synthetic
from fastmb.ops import backends
from tests.factories import make_small_dataset

SMALL_MODEL_FLAGS = "--dim 8 --epochs 2"


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    synthetic.to_event_frame(make_small_dataset()).to_csv("events.csv", index=False)

    def run_cli(command):
        monkeypatch.setattr(sys, "argv", ["fastmb", *command.split(" ")])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_cli


def test_cli_trains_and_serves_from_event_log(run_cli, tmp_path):
    train_result = run_cli(f"train events.csv --output shop.model {SMALL_MODEL_FLAGS}")
    assert train_result.exit_code == 0
    assert "Rows read" in train_result.stderr
    assert all(
        name in train_result.stdout
        for name in ("popularity", "cart rule", "most recent", "Discovery")
    )
    assert run_cli("recommend shop.model -k 10 --output recs.csv").exit_code == 0
    recommendations = pd.read_csv("recs.csv")
    assert recommendations.item.tolist() == Recommender.load("shop.model").recommend().item.tolist()

    (tmp_path / "blocked.csv").write_text(f"name,Item ID\nx,{recommendations.item[0]}\n")
    user = recommendations.user[0]
    output = run_cli(f"recommend shop.model -k 1 --users {user},=new --block blocked.csv").stdout
    assert [line.split(",")[0] for line in output.splitlines()] == ["user", user, "'=new"]
    assert output.splitlines()[1].split(",")[1] == recommendations.item[1]
    assert run_cli("similar shop.model --items sku-1 -k 2").stdout.count("sku-1,") == 2
    assert run_cli("vectors shop.model items").stdout.splitlines()[0] == "item," + ",".join(
        f"v{n}" for n in range(8)
    )


def test_cli_train_and_evaluate_print_json_reports(run_cli):
    log = pd.read_csv("events.csv")
    log[: len(log) * 9 // 10].to_csv("early.csv", index=False)
    options = "--json --model lightgcn-chcf --no-history --layers 2 --behavior-weights 1,2,1"
    report = json.loads(run_cli(f"train early.csv -o m {SMALL_MODEL_FLAGS} {options}").stdout)
    assert report["settings"]["layers"] == [2]
    assert report["history_features"] is None
    evaluation = json.loads(run_cli("evaluate m events.csv --json --cutoffs 5").stdout)
    assert (
        evaluation["overall"]["cart rule"]["hr@5"]["low"]
        > evaluation["overall"]["popularity"]["hr@5"]["high"]
    )


def test_cli_train_on_published_split_excludes_test_file(run_cli, tmp_path):
    (tmp_path / "split").mkdir()
    for name, text in {"cart": "0 1 2\n1 0", "train": "0 1\n1 2", "test": "0 2\n1 2"}.items():
        (tmp_path / "split" / f"{name}.txt").write_text(text)
    assert (
        "1 of 2 held-out purchases overlap"
        in run_cli(f"train split -o m {SMALL_MODEL_FLAGS}").stdout
    )
    assert Recommender.load("m").recommend(0).item.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.csv -o m", "no such file"),
        ("train events.csv -o nowhere/m", "cannot write"),
        ("train events.csv -o .", "a directory"),
        ("train events.csv -o events.csv", "also an input"),
        ("train *.csv -o events.csv", "also an input"),
        ("train events.csv -o m --dim 0", "dim"),
        ("train events.csv -o m --layers a", "--layers"),
        ("train events.csv -o m --user \x1b[2J", "\\x1b[2J"),
        ("recommend events.csv", "not a fastmb model"),
        ("recommend missing.model", "missing.model"),
        ("recommend events.csv --block blocked.txt", "no such file"),
    ],
)
def test_cli_invalid_input_prints_error_and_writes_no_files(run_cli, tmp_path, command, message):
    result = run_cli(command)
    assert result.exit_code == 1
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["events.csv"]


def test_cli_escapes_control_characters_in_ids(run_cli, tmp_path, monkeypatch):
    (tmp_path / "odd.csv").write_text("user,item,event\na,\x1b[2Jx,view\nb,y,buy\nb,y,\x1b]0;z\n")
    assert "\x1b" not in run_cli(f"train odd.csv -o m {SMALL_MODEL_FLAGS}").stderr
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "a,\\x1b[2Jx" in run_cli("recommend m").stdout


def test_doctor_reports_incorrect_kernel(run_cli, monkeypatch):
    passing_result = run_cli("doctor")
    assert passing_result.exit_code == 0
    assert "portable  ok" in passing_result.stdout
    monkeypatch.setattr(backends.load_extension("portable"), "rank_of", lambda *_: None)
    failing_result = run_cli("doctor")
    assert failing_result.exit_code == 1
    assert "portable  FAILED       rank_of" in failing_result.stdout


def test_cli_recommend_with_events_and_per_user_filter_explains_rows(run_cli, tmp_path):
    run_cli(f"train events.csv -o m --no-evaluate {SMALL_MODEL_FLAGS}")
    rows = "visitor,sku-1,cart\nvisitor,sku-2,cart\nvisitor,unknown,view\n"
    (tmp_path / "fresh.csv").write_text(f"user,item,event\n{rows}")
    (tmp_path / "block.csv").write_text("user,item\nvisitor,sku-2\n")
    result = run_cli(
        "recommend m -k 1 --users visitor --events fresh.csv --block block.csv --explain"
    )
    assert result.stdout.splitlines()[1].startswith("visitor,sku-1,1,")
    assert result.stdout.splitlines()[1].endswith(",false,in cart")
    assert "unknown item 1" in result.stderr
    assert run_cli("recommend m --events fresh.csv -o fresh.csv").exit_code != 0
    assert (
        run_cli("similar m --items sku-1 --allow sku-2,sku-3 --block sku-3").stdout.count("\n") == 2
    )


def test_cli_train_from_private_log_writes_private_model(run_cli, tmp_path):
    (tmp_path / "events.csv").chmod(0o600)
    run_cli(f"train events.csv -o m --no-evaluate --no-history {SMALL_MODEL_FLAGS}")
    assert (tmp_path / "m").stat().st_mode & 0o077 == 0


def test_cli_later_logs_are_read_in_terms_of_the_model(run_cli, tmp_path):
    run_cli(f"train events.csv -o m --no-evaluate {SMALL_MODEL_FLAGS}")
    rows = "kunde,ware,event,time\nnew,sku-1,cart,2026-03-03\nnew,sku-2,view,2026-03-03\n"
    (tmp_path / "day.csv").write_text(rows + "u1,sku-1,remove_from_cart,2026-03-03\n")
    assert "--user, --item" in run_cli("recommend m --events day.csv").stderr
    columns = "--user kunde --item ware"
    served = run_cli(f"recommend m -k 1 --users new --events day.csv {columns} --explain")
    assert served.stdout.endswith((",false,in cart\n", ",false,viewed\n"))
    for flags in (columns, f"{columns} --funnel view,cart,buy"):
        assert "1 new users" in run_cli(f"train day.csv --from-model m -o next {flags}").stderr
    (tmp_path / "day.csv").write_text("user,item,time\nnew,sku-1,2026-03-03\n")
    assert "no behaviour column" in run_cli("train day.csv --from-model m -o next").stderr


@pytest.mark.parametrize("flags", ["", " --funnel view+cart,buy"])
def test_cli_evaluate_without_purchases_prints_empty_report(run_cli, flags):
    run_cli(f"train events.csv -o m --no-evaluate --no-history {SMALL_MODEL_FLAGS}{flags}")
    day = pd.DataFrame({"user": "u1", "item": "sku-1", "event": ["view", "cart", "paid"]})
    day.assign(time="2026-03-03").to_csv("day.csv", index=False)
    result = run_cli(f"evaluate m day.csv --json{flags}")
    assert result.exit_code == 0
    assert "Ignored behaviours: 'paid' (1)" in result.stderr
    report = json.loads(result.stdout)
    assert report["overall"] == {}
    assert report["notes"] == ["No metrics: there are no purchases to evaluate on."]


def test_cli_evaluate_without_behavior_column_counts_rows_as_purchases(run_cli, tmp_path):
    run_cli(f"train events.csv -o m --no-evaluate --no-history {SMALL_MODEL_FLAGS}")
    (tmp_path / "orders.csv").write_text("user,item\nu1,sku-1\nu2,sku-1\n")
    report = json.loads(run_cli("evaluate m orders.csv --json").stdout)
    assert report["counts"]["held_out_purchases"] == 2


@pytest.mark.parametrize(
    "rows",
    ["", "new,sku-1,search\n", "new,sku-9,view\nnew,sku-1,view\n", "NA,sku-1,view\n" * 5],
    ids=["empty", "other behaviour", "row order", "null spelling"],
)
def test_cli_recommend_events_with_column_flags_match_known_names(run_cli, tmp_path, rows):
    run_cli(f"train events.csv -o m --no-evaluate {SMALL_MODEL_FLAGS}")
    (tmp_path / "known.csv").write_text(f"user,item,event\n{rows}")
    (tmp_path / "unknown.csv").write_text(f"kunde,ware,event\n{rows}")
    command = "recommend m -k 3 --users new,NA --events"
    expected = run_cli(f"{command} known.csv")
    assert expected.exit_code == 0
    assert run_cli(f"{command} unknown.csv --user kunde --item ware") == expected
