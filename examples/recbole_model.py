"""A RecBole model with the CHCF loss, trained by RecBole's `Trainer`.

`make recbole` installs RecBole in a separate environment and runs this file.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.trainer import Trainer
from recbole.utils import InputType, init_seed
from torch import nn

from fastmb import CHCFLoss, Pairs
from fastmb.data import synthetic


class NumPy2Config(Config):
    def compatibility_settings(self) -> None:
        """Define the `np.float` alias that RecBole's metrics use.

        The base method in RecBole 1.2.1 reads `np.float_`, which NumPy 2 removed.
        """
        np.float = np.float64


class CHCF(GeneralRecommender):
    input_type = InputType.POINTWISE

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.user_embedding = nn.Embedding(self.n_users, 32)
        self.item_embedding = nn.Embedding(self.n_items, 32)
        for embedding in (self.user_embedding, self.item_embedding):
            nn.init.normal_(embedding.weight, std=0.1)
        self.pairs = Pairs.from_matrices([dataset.inter_matrix()]).to(self.device)
        self.criterion = CHCFLoss(self.n_users, self.n_items, num_behaviors=1)

    def calculate_loss(self, interaction: Interaction) -> torch.Tensor:
        users = interaction[self.USER_ID].unique()
        return self.criterion(
            self.user_embedding(users), self.item_embedding.weight, self.pairs[users]
        )

    def full_sort_predict(self, interaction: Interaction) -> torch.Tensor:
        item_vectors = self.criterion.ranking_vectors(self.item_embedding.weight)
        return (self.user_embedding(interaction[self.USER_ID]) @ item_vectors.T).flatten()


with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
    views = zip(*synthetic.shop(users=1000, items=500, views=40_000)["view"].nonzero(), strict=True)
    lines = ["user_id:token\titem_id:token", *(f"{user}\t{item}" for user, item in views)]
    Path("shop").mkdir()
    Path("shop/shop.inter").write_text("\n".join(lines))
    options = {"data_path": ".", "train_neg_sample_args": None, "learning_rate": 0.01}
    options |= {"epochs": 25, "eval_batch_size": 10**6}
    config = NumPy2Config(CHCF, "shop", config_dict=options)
    init_seed(0, reproducibility=True)
    train, _, test = data_preparation(config, create_dataset(config))
    trainer = Trainer(config, CHCF(config, train.dataset).to(config["device"]))
    trainer.fit(train, saved=False)
    result = trainer.evaluate(test, load_best_model=False)

print({metric: float(value) for metric, value in result.items()})
assert result["hit@10"] > 0.25  # a random ranking scores about 0.06
