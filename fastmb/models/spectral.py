"""Spectral initialization: embeddings from the leading singular vectors of the user-item graph."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.pairs import Pairs
from fastmb.ops.propagate import propagate

# Selected on validation: fewer iterations discover less, and more rank touched items worse.
ITERATION_COUNT = 4
# These suppress small groups of users with items of their own, whose singular values would be near
# 1, so that `dim` of them would displace all other structure. See `_compute_row_scales`.
DEGREE_OFFSET = 10
DEGREE_DISCOUNT = 0.9
# Relative to the largest eigenvalue. It keeps rounding errors small if the rank is below dim.
WHITENING_EPS = 1e-6


@torch.no_grad()
def compute_spectral_embeddings(pairs: Pairs, initial_item_emb: Tensor) -> tuple[Tensor, Tensor]:
    """Return (num_users, dim) and (num_items, dim) unit vectors; 0 for a row without pairs.

    They come from subspace iteration on the regularized, normalized adjacency matrix of all
    behaviors, starting from the (num_items, dim) `initial_item_emb`.
    """
    edge_index, (num_users, num_items) = (pairs.get_row_indices(), pairs.indices), pairs.shape
    graph = BipartiteGraph(edge_index, num_users=num_users, num_items=num_items).to(pairs.device)
    degrees = graph.indptr.diff().float()
    user_scales, item_scales = map(_compute_row_scales, degrees.split([num_users, num_items]))
    propagate_once = functools.partial(propagate, graph, layers=1, combine="last")
    item_emb = initial_item_emb
    user_emb = item_emb.new_zeros(num_users, item_emb.shape[1])
    for _ in range(ITERATION_COUNT):
        user_emb = propagate_once(user_emb, item_emb * item_scales)[0].mul_(user_scales**2)
        item_emb = _whiten_columns(propagate_once(user_emb, item_emb)[1].mul_(item_scales))
    user_emb = propagate_once(user_emb, item_emb * item_scales)[0]
    return F.normalize(user_emb), F.normalize(item_emb)


def align_embeddings(emb: Tensor, target_emb: Tensor) -> Tensor:
    """Return the rotation of `emb` that is nearest to `target_emb`. Both are (row_count, dim)."""
    left_vectors, _, right_vectors = torch.linalg.svd(emb.T @ target_emb)
    return emb @ (left_vectors @ right_vectors)


def _compute_row_scales(degrees: Tensor) -> Tensor:
    """Return (row_count, 1) factors that raise each of one side's `degrees` by their mean plus
    `DEGREE_OFFSET`, and almost remove the rows of degree 1, which connect no other rows."""
    numerators = (degrees - DEGREE_DISCOUNT).clamp(min=0)
    return (numerators / (degrees + degrees.mean() + DEGREE_OFFSET)).sqrt()[:, None]


def _whiten_columns(emb: Tensor) -> Tensor:
    """Return the nearest matrix with orthonormal columns, which unlike QR needs no full rank."""
    eigenvalues, eigenvectors = torch.linalg.eigh((emb.T @ emb).double())
    scales = (eigenvalues.clamp(min=0) + WHITENING_EPS * eigenvalues[-1] + 1e-30).rsqrt()
    return emb @ (eigenvectors * scales @ eigenvectors.T).float()
