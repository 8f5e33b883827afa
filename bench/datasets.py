"""The papers' datasets, or generated ones of the same shapes, and models trained on them."""

import functools
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from filelock import FileLock

from bench.cache import get_cache_path, hash_tensors
from fastmb import Interactions, Recommender, Settings, read_split
from fastmb.data import synthetic
from fastmb.data.holdout import split_holdout
from fastmb.distributed import SINGLE_PROCESS
from fastmb.inference.second_stage import SecondStage
from fastmb.models.registry import build_model
from fastmb.training.pipeline import TrainingPipeline, TrainingPlan

# num_users, num_items, and the number of pairs of each behaviour.
SHAPES = {
    "tmall": (15_449, 11_953, {"view": 873_954, "cart": 195_476, "buy": 92_180}),
    "beibei": (21_716, 7_977, {"view": 2_412_586, "cart": 642_622, "buy": 282_860}),
    "taobao": (48_749, 39_493, {"cart": 193_747, "buy": 211_022}),
}
NAMES = list(SHAPES)
EPOCHS = 100
VIEWS_PER_PAIR = {"view": 1.5, "cart": 7, "buy": 13}


def generate_dataset(num_users, num_items, pair_counts):
    """Return synthetic `Interactions` without timestamps, subsampled to `pair_counts`."""
    num_views = max(count * VIEWS_PER_PAIR[name] for name, count in pair_counts.items())
    data = synthetic.shop(num_users, num_items, int(num_views))
    rng, matrices = np.random.default_rng(0), {}
    for name, pair_count in pair_counts.items():
        matrices[name] = matrix = data[name]
        matrix.data[rng.permutation(matrix.nnz)[pair_count:]] = 0
    return Interactions.from_matrices(matrices)


class Dataset:
    """The split `name` in `data_directory`, or a generated one if `data_directory` is empty."""

    def __init__(self, name, data_directory, device):
        self.name, self.device = name, device
        if data_directory:
            self.train, self.test = read_split(Path(data_directory, name))
        else:
            self.train, self.test = split_holdout(generate_dataset(*SHAPES[name]), "random", seed=0)

    @functools.cached_property
    def recommender(self):
        """The default model after `EPOCHS` epochs, cached on disk."""
        recommender, data = Recommender(epochs=EPOCHS, device=self.device), self.train
        key = (
            data.behaviors,
            data.num_items,
            hash_tensors(data.pairs.arrays),
            recommender.settings,
        )
        path = get_cache_path(f"{self.name}-", key, ".model", ["datasets.py"])
        with FileLock(path.with_suffix(".lock")):  # only one xdist worker trains it
            if not path.exists():
                # Skip the validation stage: no op's timing depends on the second stage.
                plan = TrainingPlan(EPOCHS, SecondStage.get_default(has_times=False))
                with mock.patch.object(TrainingPipeline, "select_plan", return_value=plan):
                    recommender.fit(data).save(path)
        return Recommender.load(path, device=self.device)

    def build_trained_model(self, communicator=SINGLE_PROCESS):
        """Return a `Model` with the weights of `recommender` and a new optimiser."""
        model = build_model(Settings(), self.train, self.device, communicator)
        model.load_full_state(model.state_dict(), self.recommender.fitted.weights)
        return model

    def get_ranking_inputs(self, num_users):
        """Return (num_users, dim) vectors of random users, all item vectors, and the purchases."""
        ranker, generator = self.recommender.fitted.ranker, torch.Generator().manual_seed(0)
        users = torch.randperm(len(ranker.pairs), generator=generator)[:num_users].to(self.device)
        return ranker.user_vectors[users], ranker.item_vectors, ranker.pairs.only(-1)[users]

    def capture_loss_inputs(self, batch_size):
        """Return the four tensors, the pairs and the options of one step's `chcf_loss` call."""
        model = self.build_trained_model()
        users = torch.randperm(self.train.num_users, generator=torch.Generator().manual_seed(0))
        users, criterion, captured = users[:batch_size].to(self.device), model.criterion, []
        criterion.register_forward_pre_hook(lambda _, inputs: captured.extend(inputs))
        model.loss(users)
        tensors = (*captured[:2], criterion.user_bounds[users], criterion.item_bounds)
        tensors = [tensor.detach().clone().requires_grad_() for tensor in tensors]
        return tensors, captured[2], criterion.options._asdict()
