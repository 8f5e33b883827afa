import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

from fastmb import Recommender
from fastmb.inference import model_file
from fastmb.storage import tensor_file
from tests.factories import make_interactions, recommend_live

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved_model(tmp_path):
    recommender = Recommender(epochs=1).fit(
        make_interactions([("a", "x", "buy"), ("b", "y", "view")])
    )
    recommender.save(tmp_path / "shop.model")
    return recommender, tmp_path / "shop.model"


@pytest.mark.parametrize("version", range(1, model_file.VERSION + 1))
def test_load_released_format_supports_recommend_and_warm_start(version, tmp_path):
    loaded = Recommender.load(FIXTURES / f"format-{version}.safetensors")
    expected = pd.DataFrame(json.loads((FIXTURES / f"format-{version}.json").read_text()))
    pd.testing.assert_frame_equal(
        loaded.recommend(["u0", "u1", "new"], k=5), expected, check_dtype=False, atol=1e-5
    )
    loaded.save(tmp_path / "copy")
    pd.testing.assert_frame_equal(
        Recommender.load(tmp_path / "copy").recommend(), loaded.recommend()
    )
    unfiltered = loaded.recommend(k=5)
    pd.testing.assert_frame_equal(recommend_live(loaded, k=5), unfiltered)
    assert loaded.score(unfiltered.user, unfiltered.item).tolist() == unfiltered.score.tolist()
    events = pd.DataFrame({"user": ["new"], "item": ["sku-1"], "event": ["cart"]})
    assert loaded.recommend("new", k=1, events=events).item.tolist() == ["sku-1"]

    old_data = loaded.fitted.history.to_interactions(
        loaded.fitted.users.ids, loaded.fitted.items.ids
    )
    warm_started = Recommender(dim=loaded.settings.dim).fit(old_data, from_model=loaded)
    assert "replaces them: 0 of" in warm_started.notes[0]
    next_day = make_interactions([("new", "sku-1", "buy", loaded.fitted.history.end_time + 10**8)])
    warm_started.fit(next_day, from_model=loaded)
    assert warm_started.fitted.users.ids.tolist() == [*loaded.fitted.users.ids, "new"]
    assert len(warm_started.fitted.history.items) == len(loaded.fitted.history.items) + 1


def test_load_invalid_file_raises_specific_error(saved_model, monkeypatch):
    recommender, path = saved_model
    file_bytes = path.read_bytes()
    for content, message in [
        (file_bytes[:-1], "truncated"),
        (file_bytes[:40], "truncated"),
        (b"", "truncated"),
        (pickle.dumps(list(range(20))), "not a fastmb model"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not a fastmb model"),
        (file_bytes.replace(b"item_vectors", b"item_vectorz"), "corrupt"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            Recommender.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "VERSION", 99)
        recommender.save(path)
    with pytest.raises(ValueError, match="format version 99"):
        Recommender.load(path)


def test_save_write_error_preserves_existing_file(saved_model, monkeypatch):
    recommender, path = saved_model
    original_bytes = path.read_bytes()

    def write_partial_file(tensors, temp_path, metadata):
        temp_path.write_bytes(b"partial")
        raise OSError("disk full")

    monkeypatch.setattr(tensor_file, "save_file", write_partial_file)
    with pytest.raises(OSError, match="disk full"):
        recommender.save(path)
    assert path.read_bytes() == original_bytes
    assert list(path.parent.iterdir()) == [path]


def test_save_through_symlink_preserves_link_and_permissions(saved_model):
    recommender, path = saved_model
    path.chmod(0o640)
    (link := path.with_name("current")).symlink_to(path)
    recommender.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
