import math

import pytest
import torch

from fastmb.models.mb_cgcn import bpr_loss


@pytest.mark.parametrize("batch_size", [1, 8])
def test_bpr_loss_equal_scores_returns_ln_2(batch_size):
    user_emb, item_emb = torch.randn(2, batch_size, 4)
    assert bpr_loss(user_emb, item_emb, item_emb).item() == pytest.approx(math.log(2))
