"""Fused kernels for multi-behaviour recommenders behind a thin PyTorch API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastmb.data.interactions import Interactions as Interactions
    from fastmb.data.logs.reader import read_events as read_events
    from fastmb.data.split_files import read_split as read_split
    from fastmb.models.pretraining import pretrain as pretrain
    from fastmb.nn.cascade import CascadeGCN as CascadeGCN
    from fastmb.nn.chcf import CHCFLoss as CHCFLoss
    from fastmb.ops.chcf import chcf_loss as chcf_loss
    from fastmb.ops.chcf import chcf_loss_from_scores as chcf_loss_from_scores
    from fastmb.ops.edge_softmax import edge_softmax as edge_softmax
    from fastmb.ops.graph import BipartiteGraph as BipartiteGraph
    from fastmb.ops.neighbors import item_neighbors as item_neighbors
    from fastmb.ops.neighbors import walk_scores as walk_scores
    from fastmb.ops.neighbors import walk_top_k as walk_top_k
    from fastmb.ops.pairs import Pairs as Pairs
    from fastmb.ops.propagate import propagate as propagate
    from fastmb.ops.ranking import rank_of as rank_of
    from fastmb.ops.ranking import top_k as top_k
    from fastmb.ops.softmax import logsumexp_scores as logsumexp_scores
    from fastmb.ops.softmax import softmax_loss as softmax_loss
    from fastmb.ops.spmm import edge_dot as edge_dot
    from fastmb.ops.spmm import spmm as spmm
    from fastmb.recommender import Recommender as Recommender
    from fastmb.settings import Settings as Settings

# Names load on first use: the ops never import pandas, and `fastmb --help` never imports torch.
_EXPORT_MODULES = {
    "BipartiteGraph": "ops.graph",
    "CHCFLoss": "nn.chcf",
    "CascadeGCN": "nn.cascade",
    "Interactions": "data.interactions",
    "Pairs": "ops.pairs",
    "Recommender": "recommender",
    "Settings": "settings",
    "chcf_loss": "ops.chcf",
    "chcf_loss_from_scores": "ops.chcf",
    "item_neighbors": "ops.neighbors",
    "edge_dot": "ops.spmm",
    "edge_softmax": "ops.edge_softmax",
    "logsumexp_scores": "ops.softmax",
    "pretrain": "models.pretraining",
    "propagate": "ops.propagate",
    "rank_of": "ops.ranking",
    "read_events": "data.logs.reader",
    "read_split": "data.split_files",
    "softmax_loss": "ops.softmax",
    "spmm": "ops.spmm",
    "top_k": "ops.ranking",
    "walk_scores": "ops.neighbors",
    "walk_top_k": "ops.neighbors",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fastmb' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"fastmb.{_EXPORT_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
