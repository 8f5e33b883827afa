"""One rank of test_scale.py's torchrun launch. Prints the epoch times and the last loss as JSON.

python -m torch.distributed.run -m bench.distributed_worker DATA
"""

import json
import sys
import time

import torch

from bench.datasets import Dataset
from fastmb.cli import torchrun
from fastmb.distributed import Communicator


def main(data_directory):
    with torchrun.init_process_group("cpu") as (group, _):
        dataset = Dataset("taobao", data_directory, torch.device("cpu"))
        model, seconds = dataset.build_trained_model(Communicator(group)), []
        for epoch in range(1, 6):
            start_time = time.perf_counter()
            loss = model.train_epoch(epoch)
            seconds.append(time.perf_counter() - start_time)
    if torchrun.is_main_process():
        print(json.dumps({"seconds": seconds[1:], "loss": loss}))


if __name__ == "__main__":
    main(sys.argv[1])
