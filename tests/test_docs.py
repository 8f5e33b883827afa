"""Runs each documentation page's snippets, in order, in a directory that contains events.csv."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from fastmb.data import synthetic
from tests.factories import make_small_dataset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Installation, benchmark and torchrun commands are covered by other checks.
SKIPPED_COMMANDS = re.compile(r"^(make|pip|git|pytest|python|torchrun|bench/|\.ci/)", re.MULTILINE)


def extract_snippets(page):
    matches = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [
        (language, code)
        for language, code in matches
        if language == "python" or not SKIPPED_COMMANDS.search(code)
    ]


def run_shell(code):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", "-ec", code],
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, code + process.stderr
    return process.stdout


@pytest.fixture
def events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return synthetic.to_event_frame(make_small_dataset())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_snippets(page)], ids=lambda page: page.name
)
def test_doc_snippets_in_order_run_without_error(page, events):
    events.to_csv("events.csv", index=False)
    namespace = {}
    for language, code in extract_snippets(page):
        exec(code, namespace) if language == "python" else run_shell(code)


def test_warm_start_snippet_with_updated_events_recommends_for_current_users(events):
    (warm_start_script,) = [
        code
        for _, code in extract_snippets(ROOT / "docs/command-line.md")
        if "--from-model" in code
    ]
    events[events.user_id != "u7"].to_csv("events.csv", index=False)
    run_shell("fastmb train events.csv --output shop.model --epochs 4 --no-evaluate")
    events[events.user_id != "u8"].to_csv("events.csv", index=False)
    run_shell(warm_start_script)
    assert set(pd.read_parquet("recs.parquet").user) == set(events.user_id) - {"u8"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_links_with_relative_paths_resolve(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
