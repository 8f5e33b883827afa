import pytest

from fastmb import Recommender, Settings
from fastmb.errors import MemoryLimitError
from fastmb.inference.second_stage import SecondStage
from fastmb.training import cost, pipeline
from tests.factories import make_small_dataset


def test_fit_above_long_fit_pairs_prints_cost_estimate(monkeypatch, capsys):
    monkeypatch.setattr(cost, "LONG_FIT_PAIRS", 1000)
    Recommender(dim=8, epochs=1).fit(make_small_dataset())
    assert "per epoch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("history", "evaluate", "is_warm_start", "expected_seconds"),
    [
        (False, False, False, 20),
        (True, False, False, 40),
        (True, True, False, 60),
        (True, True, True, 10),
    ],
)
def test_cost_estimate_total_covers_all_stages(
    history, evaluate, is_warm_start, expected_seconds, monkeypatch, capsys
):
    monkeypatch.setattr(cost, "LONG_FIT_PAIRS", 1000)
    monkeypatch.setattr(cost, "estimate_epoch_seconds", lambda *_: 10.0)
    monkeypatch.setattr(cost, "estimate_second_stage_seconds", lambda *_: 0.0)
    data, settings = make_small_dataset(), {"dim": 8, "history": history, "split": "random"}
    recommender, source_model = Recommender(epochs=2, **settings), None
    if is_warm_start:
        # A selected rule would be validated again.
        monkeypatch.setattr(
            pipeline, "select_second_stage", lambda *_: SecondStage.get_default(True)
        )
        source_model = recommender.fit(data, progress=False)
        recommender = Recommender(**settings)
    recommender.fit(data, evaluate=evaluate, from_model=source_model)
    assert 10 * len(recommender.curve) == expected_seconds
    assert f"{expected_seconds} s in total" in capsys.readouterr().err


def test_fit_exceeding_device_memory_raises_memory_limit_error(monkeypatch):
    monkeypatch.setattr(cost, "_get_total_memory", lambda _: 10**6)
    with pytest.raises(MemoryError, match="lower `dim`") as exception_info:
        Recommender().fit(make_small_dataset())
    assert isinstance(exception_info.value, MemoryLimitError)
    assert exception_info.value.parameters == ["dim", "min_user_events", "min_item_events", "since"]


def test_cost_estimates_with_history_include_second_stage():
    data, plain, default = make_small_dataset(), Settings(history=False), Settings()
    assert cost.estimate_second_stage_seconds(plain, data) == 0
    assert cost.estimate_second_stage_seconds(default, data) > 0
    fitted = Recommender(epochs=1).fit(data).fitted
    tensors = [*fitted.ranker.untouched_lists, fitted.catalog.get_neighbors("all").values]
    extra_bytes = cost.estimate_memory_bytes(default, data) - cost.estimate_memory_bytes(
        plain, data
    )
    assert extra_bytes > sum(tensor.nbytes for tensor in tensors)
