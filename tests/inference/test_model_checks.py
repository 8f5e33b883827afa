from pathlib import Path

import pytest
import torch

from fastmb import Recommender
from fastmb.inference.model_checks import check_version_1_tensors
from fastmb.storage import tensor_file

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.safetensors"


def test_check_version_1_tensors_accepts_released_file():
    assert check_version_1_tensors(*tensor_file.read_tensors(FIXTURE, "model", 1)) is None
    assert Recommender.load(FIXTURE).fitted.epochs == 10


@pytest.mark.parametrize(
    ("name", "start", "stop", "value", "message"),
    [
        ("indptr", 5, 6, 0, "non-decreasing"),
        ("indices", 50, 53, 0, "strictly increasing"),
        ("indices", 50, 51, 200, "from 0 to 199"),
        ("masks", 9, 10, 0, "masks"),
        ("masks", 9, 10, 8, "masks"),
        ("user_vectors", 9, 10, torch.nan, "non-finite"),
        ("user_vectors", 9, 10, 0, "stored weights"),
        ("item_vectors", 9, 10, 7, "stored weights"),
        ("item_vectors", 9, 17, 0, "consecutive zeros"),
        ("touched_scores", 9, 17, 0, "consecutive zeros"),
        ("weights/encoder.user_embedding.weight", 9, 17, 0, "consecutive zeros"),
        ("weights/head", 0, 1, 0, "stored weights"),
        ("user_ids", 9, 17, 0, "char"),
    ],
)
def test_check_version_1_tensors_changed_values_raise(name, start, stop, value, message):
    metadata, tensors = tensor_file.read_tensors(FIXTURE, "model", 1)
    tensors[name].view(-1)[start:stop] = value
    with pytest.raises(ValueError, match=message):
        check_version_1_tensors(metadata, tensors)


@pytest.mark.parametrize(
    ("ids", "message"), [(torch.arange(200) // 2, "duplicates"), (torch.arange(199), "shape")]
)
def test_check_version_1_tensors_invalid_ids_raise(ids, message):
    metadata, tensors = tensor_file.read_tensors(FIXTURE, "model", 1)
    with pytest.raises(ValueError, match=message):
        check_version_1_tensors(metadata, tensors | {"item_ids": ids})
