import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fastmb import Recommender
from fastmb.data import synthetic
from tests.factories import make_small_dataset


def run_torchrun(world_size, *args):
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        port = port_socket.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {world_size} --master-addr 127.0.0.1"
    return subprocess.run(
        [sys.executable, *launcher.split(), f"--master-port={port}", "-m", *map(str, args)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.parametrize("world_size", [2, 3])
def test_process_group_matches_single_process(world_size, tmp_path):
    result = run_torchrun(world_size, "tests.distributed.worker", tmp_path)
    assert result.stdout.count("checked") == world_size, result.stderr[-4000:]


def test_train_command_under_torchrun_reports_once_and_saves_full_model(tmp_path):
    log_path, model_path = tmp_path / "events.csv", tmp_path / "shop.model"
    synthetic.to_event_frame(make_small_dataset()).to_csv(log_path, index=False)
    result = run_torchrun(
        2,
        "fastmb",
        "train",
        log_path,
        "--output",
        model_path,
        "--epochs=10",
        "--device=cpu",
        "--json",
    )
    assert result.returncode == 0, result.stderr[-4000:]
    overall = json.loads(result.stdout)["overall"]
    assert overall["model"]["hr@10"]["low"] > overall["popularity"]["hr@10"]["high"]
    assert result.stderr.count("Rows read") == 1
    assert (
        len(Recommender.load(model_path).item_vectors().vectors) == make_small_dataset().num_items
    )


def test_train_command_failed_rank_stops_job(tmp_path):
    synthetic.to_event_frame(make_small_dataset()).to_csv(
        log_path := tmp_path / "events.csv", index=False
    )
    result = run_torchrun(
        2, "fastmb", "train", log_path, "--output", tmp_path / "no" / "m", "--device=cpu"
    )
    assert result.returncode
    assert "cannot write" in result.stderr
