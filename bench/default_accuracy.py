"""Fits the default `Recommender` on the papers' data, and prints its reports as Markdown.

    python -m bench.default_accuracy DATA [--seeds 3] [--only tmall]

Each seed also shuffles the user and item ids, since some of the published ids follow time.
"""

import argparse
import functools
import time
from pathlib import Path

import numpy as np

from bench.cache import hash_directory, load_or_compute
from bench.datasets import NAMES
from fastmb import Interactions, Recommender, read_split


def shuffle_ids(data, seed):
    rng = np.random.default_rng(seed)
    users, items = rng.permutation(data.num_users), rng.permutation(data.num_items)
    return Interactions.from_matrices({name: data[name][users][:, items] for name in data})


def evaluate_seed(directory, seed):
    train, test = (shuffle_ids(data, seed) for data in read_split(directory))
    start_time = time.process_time()
    recommender = Recommender(seed=seed).fit(train, progress=False)
    cpu_seconds, report = time.process_time() - start_time, recommender.evaluate(test)
    metrics = {
        method: [
            row["hr@10"].value,
            row["ndcg@10"].value,
            report.discovery.get(method, report.discovery["popularity"])["hr@10"].value,
        ]
        for method, row in report.overall.items()
    }
    return {"metrics": metrics, "cpu_seconds": cpu_seconds, "notes": recommender.notes}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="directory with tmall/, beibei/ and taobao/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=NAMES)
    args = parser.parse_args()
    for name in [args.only] if args.only else NAMES:
        directory = args.data / name
        results = [
            load_or_compute(
                (hash_directory(directory), seed),
                functools.partial(evaluate_seed, directory, seed),
                ".json",
                ["default_accuracy.py"],
            )
            for seed in range(args.seeds)
        ]
        print(f"\n{name}: {np.mean([r['cpu_seconds'] for r in results]):.0f} s of CPU time a fit")
        print(*{note for result in results for note in result["notes"]}, sep="\n")
        print("\n| | HR@10 | NDCG@10 | Discovery HR@10 |\n|---|---|---|---|")
        for method in results[0]["metrics"]:
            values = np.array([result["metrics"][method] for result in results]).T
            cells = (f"{column.mean():.4f} ± {np.ptp(column) / 2:.4f}" for column in values)
            print(f"| {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
