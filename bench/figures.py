"""Plots the figures in docs/ from a benchmark run that was saved with --benchmark-json.

python -m bench.figures RESULTS.json... --data DATA
"""

import argparse
import json
from pathlib import Path

import torch

from bench.datasets import Dataset
from fastmb.training import plots

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PLOTTED_PREFIXES = (
    "chcf_loss, t",
    "chcf_loss, b",
    "chcf_loss_from",
    "CascadeGCN",
    "top_k, t",
    "rank_of, t",
)


def plot_speedups(comparisons):
    figure, (axes,) = plots.create_figure(1, width=8, height=3.6)
    for title, rows in comparisons.items():
        if title.startswith(PLOTTED_PREFIXES) and "epoch 25," not in title:
            fastmb_result, *baseline_results = (
                (row["quartiles"][1], name) for name, row in rows.items()
            )
            baseline_seconds, label = min(baseline_results)
            speedup = baseline_seconds / fastmb_result[0]
            bar = axes.barh(title.split(":")[0], speedup, color="C0")
            axes.bar_label(bar, [f" {speedup:.1f}× {label.split(',')[0]}"])
    axes.invert_yaxis()
    axes.set(title="Speed against the fastest baseline", xscale="log", xlim=(1, 80))
    axes.set_xticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    plots.save_figure(figure, DOCS_DIRECTORY / "speed.png")


def plot_learning_curves(curves):
    figure, panels = plots.create_figure(len(curves), width=6, height=3)
    for axes, (name, methods) in zip(panels, curves.items(), strict=True):
        for label, points in methods.items():
            axes.plot(*zip(*points, strict=True), label=label.replace("fastmb", "gmf-chcf"))
        axes.set(title=name, xlabel="seconds of training", xscale="log")
    panels[0].set(ylabel="validation NDCG@10")
    panels[-1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    plots.save_figure(figure, DOCS_DIRECTORY / "learning.png")


def plot_learned_bounds(recommender):
    figure, panels = plots.create_figure(3, width=3.5, height=3)
    for axes, side in zip(panels, ("user", "item"), strict=False):
        plots.plot_bounds(axes, recommender.fitted, side)
    user_bounds, item_bounds = (
        recommender.fitted.weights[f"criterion.{s}_bounds"] for s in ("user", "item")
    )
    generator = torch.Generator().manual_seed(0)
    sampled_users = torch.randperm(len(user_bounds), generator=generator)[:20]
    panels[2].plot(
        range(1, 21),
        user_bounds[sampled_users] * item_bounds[len(item_bounds) // 2],
        marker=".",
        linestyle="",
    )
    panels[2].set(title="One item's bound for 20 users", xlabel="user", xticks=[])
    plots.save_figure(figure, DOCS_DIRECTORY / "bounds.png")


def read_results(paths):
    """Return the comparisons (title → rows) and the curves (dataset → label → points)."""
    comparisons, curves = {}, {}
    for path in paths:
        for benchmark in json.loads(path.read_text())["benchmarks"]:
            if comparison := benchmark["extra_info"].get("comparison"):
                comparisons[comparison["title"]] = comparison["rows"]
            for name, methods in benchmark["extra_info"].get("curves", {}).items():
                curves.setdefault(name, {}).update(methods)
    return comparisons, curves


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--data")
    args = parser.parse_args()
    comparisons, curves = read_results(args.results)
    plot_speedups(comparisons)
    plot_learning_curves(curves)
    plot_learned_bounds(Dataset("tmall", args.data, torch.device("cpu")).recommender)


if __name__ == "__main__":
    main()
