"""Runs on every rank, launched by test_ranks.py. Each check compares against a single process."""

import sys
from dataclasses import asdict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastmb import CascadeGCN, CHCFLoss, Recommender, Settings, chcf_loss
from fastmb.data import synthetic
from fastmb.distributed import Communicator
from fastmb.models.registry import build_model
from fastmb.settings import MODELS
from fastmb.training import checkpoint, warm_start
from tests.factories import recommend_live
from tests.ops.inputs import make_loss_inputs
from tests.reference import assert_close, make_pairs

dist.init_process_group("gloo")
GROUP, RANK, WORLD_SIZE = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
CPU = torch.device("cpu")
LOCAL_SLICE = slice(RANK, None, WORLD_SIZE)
DATA = synthetic.shop(users=301, items=103, views=20_000)  # sizes not divisible by 2 or 3


def check_all_gather_rows(row_count):
    communicator = Communicator(GROUP)
    for expected in (torch.arange(row_count), torch.arange(row_count * 2.0).view(row_count, 2)):
        actual = communicator.all_gather_rows(communicator.shard_rows(expected), row_count)
        assert torch.equal(actual, expected)


def check_sharded_loss(num_items, reduction):
    torch.manual_seed(0)
    tensors, observed = make_loss_inputs(num_items=num_items)
    user_emb, item_emb, user_bounds, item_bounds = tensors
    pairs, options = make_pairs(observed), {"reduction": reduction}
    full_loss = chcf_loss(*tensors, pairs, **options)
    shard = (
        item_emb[LOCAL_SLICE],
        user_bounds,
        item_bounds[LOCAL_SLICE],
        pairs.shard(RANK, WORLD_SIZE),
    )
    sharded_loss = chcf_loss(user_emb, *shard, group=GROUP, **options)
    assert_close(sharded_loss, full_loss)
    grad_output = torch.randn_like(full_loss)
    grads = (torch.autograd.grad(loss, tensors, grad_output) for loss in (sharded_loss, full_loss))
    for actual, expected, rows in zip(*grads, (slice(None), LOCAL_SLICE) * 2, strict=True):
        assert_close(actual[rows], expected[rows])


def check_epoch(name, batch_size):
    """Compare the loss and the gradients of an epoch; `optimizer.step` only accumulates them."""
    results = []
    for communicator in (Communicator(GROUP), Communicator()):
        model = build_model(
            Settings(model=name, dim=8, batch_size=batch_size), DATA, CPU, communicator
        )
        model.users = model.users[: 3 * batch_size + 1]
        grad_sums = {key: torch.zeros_like(weight) for key, weight in model.named_parameters()}

        def accumulate_grads(model=model, grad_sums=grad_sums):
            for key, parameter in model.named_parameters():
                if parameter.grad is not None:
                    grad_sums[key] += parameter.grad
                parameter.grad = None

        model.optimizer.step = accumulate_grads
        results.append(
            [torch.tensor(model.train_epoch(1)), *model.gather_state(grad_sums).values()]
        )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-4)


def check_fit_and_resume(directory):
    checkpoint.MIN_WRITE_INTERVAL_SECONDS = checkpoint.WRITE_INTERVAL_FACTOR = 0
    settings = asdict(Settings(dim=8, epochs=3, split="random"))
    options = {"evaluate": True, "group": GROUP, "checkpoint": f"{directory}/state"}

    def interrupt_final_stage(record):
        if (record.stage, record.epoch) == ("final", 2):
            raise InterruptedError

    try:
        Recommender(device=CPU, **settings).fit(DATA, progress=interrupt_final_stage, **options)
    except InterruptedError:
        records = []
        resumed = Recommender(device=CPU, **settings).fit(
            DATA, resume=True, progress=records.append, **options
        )
    assert len(records) == 1
    uninterrupted = Recommender(device=CPU, **settings).fit(DATA, evaluate=True, group=GROUP)
    assert resumed.recommend().equals(uninterrupted.recommend())
    assert resumed.recommend().equals(recommend_live(resumed))  # stored by shard, and live
    assert resumed.report == uninterrupted.report
    later_data = synthetic.shop(users=301, items=103, views=20_000, days=90)
    assert uninterrupted.evaluate(later_data, group=GROUP) == uninterrupted.evaluate(later_data)
    warm_start.WARM_START_RETENTION[True] = 1.0
    zero_lr_model = Recommender(device=CPU, **settings | {"learning_rate": 0}).fit(
        DATA, from_model=uninterrupted, group=GROUP
    )
    name = "encoder.item_embedding.weight"
    assert torch.equal(zero_lr_model.fitted.weights[name], uninterrupted.fitted.weights[name])


class UserModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = CascadeGCN(DATA, dim=16, layers=(1, 0, 2))
        self.criterion = CHCFLoss(DATA.num_users, DATA.num_items, 3)

    def forward(self, batch):
        user_emb, item_emb = self.encoder()
        return self.criterion(user_emb[batch], item_emb, DATA.pairs[batch])


def check_inside_distributed_data_parallel():
    single_process, ddp_model = UserModel(), DistributedDataParallel(UserModel())
    for batch in torch.arange(51).split(25):  # the last batch is empty on every rank but 0
        single_process(batch).backward()
        (ddp_model(batch[LOCAL_SLICE]) * WORLD_SIZE).backward()
    for actual, expected in zip(ddp_model.parameters(), single_process.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, 1e-4)


for row_count in (0, 1, 6, 7):
    check_all_gather_rows(row_count)
for num_items, reduction in [(37, "sum"), (37, "none"), (1, "mean")]:
    check_sharded_loss(num_items, reduction)
for name in MODELS:
    check_epoch(name, 50)
    check_epoch(name, 2)
check_fit_and_resume(sys.argv[1])
check_inside_distributed_data_parallel()
dist.destroy_process_group()
print("checked")
