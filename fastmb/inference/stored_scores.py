"""Scores every user's candidates once, so that unfiltered lists are only read and merged."""

from dataclasses import replace

import numpy as np
import torch

from fastmb.distributed import Communicator
from fastmb.inference.candidates import (
    UNTOUCHED_CANDIDATE_COUNT,
    Candidates,
    Eligibility,
    select_top_k,
)
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.live_ranker import split_by_size


def store_scores(fitted: FittedModel, communicator: Communicator) -> FittedModel:
    """Return `fitted` with its second stage's scores in its `ranker`. All ranks must call this."""
    history, k = fitted.history, UNTOUCHED_CANDIDATE_COUNT
    users = np.arange(len(history.pairs))
    touched_scores = np.zeros(len(history.items), np.float32)
    list_scores, list_items = (np.zeros((len(users), k), t) for t in (np.float32, np.int32))
    chunks = list(split_by_size(users, history.count_entries(users) + k))
    for chunk in chunks[communicator.rank :: communicator.world_size]:
        ranker, batch = fitted.select_users(chunk)
        candidates = ranker.retrieve(batch, k, Eligibility("nothing"))
        scores, is_touched = ranker.score(candidates), candidates.entries >= 0
        touched_scores[history.indptr[chunk[0]] : history.indptr[chunk[-1] + 1]] = scores[
            is_touched
        ]
        untouched = Candidates(batch, candidates.keys[~is_touched])
        list_scores[chunk], list_items[chunk] = select_top_k(untouched, scores[~is_touched], k)
    touched, *lists = (
        communicator.all_reduce_sum(torch.from_numpy(array).to(fitted.ranker.pairs.device))
        for array in (touched_scores, list_scores, list_items)
    )
    stored = replace(fitted.ranker, touched_scores=touched, untouched_lists=(lists[0], lists[1]))
    return replace(fitted, ranker=stored)
