"""Reruns the two papers' accuracy tables, without the second stage, and prints them as Markdown.

    python -m bench.accuracy DATA [--seeds 3] [--only TEXT] [--jobs 2]

Finished runs are cached in bench/.cache/accuracy, so a second call with the same source code and
data resumes the first.
"""

import argparse
import functools
import multiprocessing
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from bench import baselines
from bench.cache import hash_directory, hash_tensors, load_or_compute
from fastmb import Interactions, Recommender, pretrain, read_split
from fastmb.data.ids import IdIndex
from fastmb.evaluation.metrics import (
    compute_dot_product_ranks,
    compute_user_metrics,
    index_held_out_pairs,
)

MAIN_EPOCHS = {"tmall": 100, "beibei": 100, "taobao": 60}  # under the CHCF loss
ABLATION_EPOCHS = 50
SPARSE_USERS_LABEL = "5 to 8 purchases"
BENCH_FILES = ("accuracy.py", "baselines.py")  # their source code is part of the cache keys


class Run(NamedTuple):
    label: str
    dataset_name: str
    paper_metrics: str = ""
    settings: dict = {}  # noqa: RUF012
    behaviors: str = ""  # space-separated; empty for all, in funnel order


def make_chcf_run(label, paper_metrics="", behaviors="", **settings):
    return Run(label, "beibei", paper_metrics, {"epochs": ABLATION_EPOCHS} | settings, behaviors)


def make_cascade_run(label, paper_metrics="", behaviors="", **settings):
    return Run(
        label, "tmall", paper_metrics, {"model": "mb-cgcn", "epochs": 2} | settings, behaviors
    )


def make_main_run(model, dataset_name, paper_metrics=""):
    settings = {"model": model, "epochs": None if model == "mb-cgcn" else MAIN_EPOCHS[dataset_name]}
    return Run(f"{model}, {dataset_name}", dataset_name, paper_metrics, settings)


FROM_SCRATCH = {"model": "mb-cgcn", "pretrain": False}
# Each table: its title, the cutoff of its metrics, and its runs.
TABLES = [
    ("Main table", 10, [
        make_main_run("mf-chcf", "tmall"),
        make_main_run("gmf-chcf", "tmall"),
        make_main_run("lightgcn-chcf", "tmall"),
        make_main_run("cascade-chcf", "tmall"),
        make_main_run("mb-cgcn", "tmall", "0.1233 / 0.0677"),
        Run("MF-BPR, tmall", "tmall", "0.0076 / 0.0036", FROM_SCRATCH | {"layers": 0}, "buy"),
        Run("LightGCN, tmall", "tmall", "0.0411 / 0.0240", FROM_SCRATCH, "buy"),
        make_main_run("mf-chcf", "beibei", "0.2053 / 0.1031"),
        make_main_run("gmf-chcf", "beibei", "0.2308 / 0.1189"),
        make_main_run("lightgcn-chcf", "beibei", "0.2436 / 0.1340"),
        make_main_run("gmf-chcf", "taobao", "0.1476 / 0.0896"),
    ]),
    ("CHCF's ablations", 10, [
        make_chcf_run("The full model", "0.1514 / 0.0916"),
        make_chcf_run("O: regression to 1 and 0", "0.0633 / 0.0312", model="regression"),
        make_chcf_run("H: no hinge", "0.0681 / 0.0486", hinge=False),
        make_chcf_run("U: item bounds only", "0.1270 / 0.0705", bounds="item"),
        make_chcf_run("I: user bounds only", "0.1232 / 0.0694", bounds="user"),
        make_chcf_run("V: no views", "0.1476 / 0.0896", "cart buy"),
        make_chcf_run("C: no carts", "0.0840 / 0.0504", "view buy"),
        *(make_chcf_run(f"{name} penalty", penalty=name) for name in ("linear", "exp")),
        *(make_chcf_run(f"α = {alpha}", alpha=alpha) for alpha in (0.1, 0.5, 0.9)),
        *(make_chcf_run(f"w = {w}", negative_weight=w) for w in (0.01, 1.0)),
        *(
            make_chcf_run(f"λ = {sixths} / 6", behavior_weights=[n / 6 for n in sixths])
            for sixths in ((4, 1, 1), (2, 2, 2), (1, 1, 4))
        ),
    ]),
    ("MB-CGCN's ablations", 20, [
        make_cascade_run("The full model", "0.2007 / 0.0880"),
        make_cascade_run("No transforms", "0.1994 / 0.0825", transform=False),
        make_cascade_run("Last block only", "0.0698 / 0.0291", aggregate="last"),
        make_cascade_run("Blocks concatenated", "0.1648 / 0.0688", aggregate="concat"),
        make_cascade_run("cart, buy", "0.1956 / 0.0851", "cart buy"),
        make_cascade_run("buy", "0.0546 / 0.0266", "buy"),
        make_cascade_run("cart, view, buy", "", "cart view buy"),
        make_cascade_run("1 layer each", "0.1923 / 0.0864", layers=1),
        make_cascade_run("2 layers each", "0.1933 / 0.0867", layers=2),
        make_cascade_run("3 layers each", "0.1967 / 0.0869", layers=3),
        make_cascade_run("No pre-training", pretrain=False, epochs=None),
    ]),
]  # fmt: skip


def pretrain_once(model, *, seed, **_default_options):
    """Runs that differ only after the first block share their pre-training."""
    data_hash = hash_tensors(t for graph in model.graphs for t in (graph.indptr, graph.indices))
    key = (data_hash, model.num_users, model.dim, model.layers[0], seed)

    def compute_embeddings():
        return {
            name: tensor
            for name, tensor in pretrain(model, seed=seed).state_dict().items()
            if "embedding" in name
        }

    model.load_state_dict(
        load_or_compute(key, compute_embeddings, ".pt", BENCH_FILES), strict=False
    )


def evaluate_run(data_directory, run, seed):
    train, test = read_split(f"{data_directory}/{run.dataset_name}")
    data = Interactions.from_matrices(
        {name: train[name] for name in run.behaviors.split() or train.behaviors}
    )
    if run.settings.get("model") == "regression":
        model = baselines.Regression(data, "cpu", seed)
        for epoch in range(1, (epochs := ABLATION_EPOCHS) + 1):
            model.train_epoch(epoch)
        vectors = model.vectors()
    else:
        with mock.patch("fastmb.models.pretraining.pretrain", pretrain_once):
            recommender = Recommender(**run.settings, history=False, seed=seed)
            fitted = recommender.fit(data, progress=False).fitted
        epochs, vectors = (
            fitted.epochs,
            (fitted.ranker.user_vectors.cpu(), fitted.ranker.item_vectors.cpu()),
        )
    held_out = index_held_out_pairs(
        test, IdIndex(train.user_ids), IdIndex(train.item_ids), train.pairs
    )
    purchases = data.pairs.only(-1)
    ranks, purchase_counts = (
        compute_dot_product_ranks(*vectors, held_out, purchases),
        purchases.indptr.diff()[held_out.user] + 1,
    )
    is_sparse = (purchase_counts >= 5) & (purchase_counts <= 8)
    results = {"epochs": epochs}
    for name, cutoff, row_mask in (
        ("10", 10, is_sparse | True),
        ("20", 20, is_sparse | True),
        (SPARSE_USERS_LABEL, 10, is_sparse),
    ):
        values = compute_user_metrics(ranks[row_mask], held_out.user[row_mask], cutoff)
        results[name] = [values[metric].mean().item() for metric in ("hr", "ndcg")]
    return results


def run_seeds(data_directory, num_seeds, num_threads, run):
    """Return one result per seed."""
    torch.set_num_threads(num_threads)
    data_hash = hash_directory(Path(data_directory, run.dataset_name))
    return [
        load_or_compute(
            (data_hash, run.settings, run.behaviors, seed),
            functools.partial(evaluate_run, data_directory, run, seed),
            ".json",
            BENCH_FILES,
        )
        for seed in range(num_seeds)
    ]


def format_metrics(results, name):
    values = np.array([result[name] for result in results])
    spreads = [f" ± {spread:.4f}" * (len(values) > 1) for spread in np.ptp(values, axis=0) / 2]
    return " / ".join(f"{mean:.4f}{s}" for mean, s in zip(values.mean(0), spreads, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="directory with the published tmall/, beibei/ and taobao/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--only", default="", help="run the rows whose table or label has this text"
    )
    parser.add_argument("--jobs", type=int, default=1, help="rows to run at once")
    args = parser.parse_args()
    num_threads = max(1, torch.get_num_threads() // args.jobs)
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        run_row = functools.partial(run_seeds, args.data, args.seeds, num_threads)
        tables = [
            (title, cutoff, [run for run in runs if args.only in f"{title} {run.label}"])
            for title, cutoff, runs in TABLES
        ]
        results_by_run = pool.imap(run_row, [run for *_, runs in tables for run in runs])
        for title, cutoff, runs in (table for table in tables if table[2]):
            columns = [
                "",
                "Epochs",
                f"HR@{cutoff} / NDCG@{cutoff}",
                "Paper",
                *[f"Users with {SPARSE_USERS_LABEL}"] * (title == "Main table"),
            ]
            print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
            for run, results in zip(runs, results_by_run, strict=False):
                cells = [
                    run.label,
                    results[0]["epochs"],
                    format_metrics(results, str(cutoff)),
                    run.paper_metrics,
                    format_metrics(results[:1], SPARSE_USERS_LABEL),
                ]
                print(f"| {' | '.join(map(str, cells[: len(columns)]))} |", flush=True)


if __name__ == "__main__":
    main()
