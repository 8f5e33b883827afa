import weakref

import pandas as pd
import pytest
import torch

from fastmb import Recommender
from fastmb.data import synthetic
from fastmb.training import checkpoint, pipeline
from fastmb.training.trainer import MAX_VALIDATIONS_WITHOUT_IMPROVEMENT
from tests.factories import make_dense_interactions, make_small_dataset


def test_fit_stops_early_and_trains_final_stage_for_best_epoch_count():
    recommender = Recommender(dim=8, split="random", history=False).fit(make_small_dataset())
    ndcg_by_epoch = {
        record.epoch: record.ndcg for record in recommender.curve if record.ndcg is not None
    }
    best_epoch = recommender.fitted.epochs
    assert ndcg_by_epoch[best_epoch] == pytest.approx(max(ndcg_by_epoch.values()), rel=0.002)
    assert max(ndcg_by_epoch) == best_epoch + MAX_VALIDATIONS_WITHOUT_IMPROVEMENT * 5
    assert [record.epoch for record in recommender.curve if record.stage == "final"] == list(
        range(1, best_epoch + 1)
    )


def make_interrupting_callback(epochs):
    """Return a callback that raises KeyboardInterrupt after `epochs` calls, and its records."""
    records = []

    def record_epoch(record):
        records.append(record)
        if len(records) == epochs:
            raise KeyboardInterrupt

    return record_epoch, records


@pytest.mark.parametrize(
    ("model", "completed_epochs"),
    [("gmf-chcf", 2), ("gmf-chcf", 5), ("gmf-chcf", 8), ("mb-cgcn", 7)],
)
def test_fit_resumed_matches_uninterrupted(model, completed_epochs, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "WRITE_INTERVAL_FACTOR", 0)
    path, data = tmp_path / "state", make_small_dataset()
    settings = {"dim": 8, "epochs": 3, "split": "random"}
    settings |= {"pretrain": False} if model == "mb-cgcn" else {}
    with pytest.raises(KeyboardInterrupt):
        Recommender(model, **settings).fit(
            data,
            evaluate=True,
            checkpoint=path,
            progress=make_interrupting_callback(completed_epochs)[0],
        )
    with pytest.raises(ValueError, match="has fingerprint"):
        Recommender(model, **settings, seed=1).fit(
            data, evaluate=True, checkpoint=path, resume=True
        )

    record_epoch, records = make_interrupting_callback(None)
    resumed = Recommender(model, **settings).fit(
        data, evaluate=True, checkpoint=path, resume=True, progress=record_epoch
    )
    uninterrupted = Recommender(model, **settings).fit(data, evaluate=True)
    assert len(records) == 9 - completed_epochs
    assert resumed.report == uninterrupted.report
    pd.testing.assert_frame_equal(resumed.recommend(), uninterrupted.recommend(), check_exact=True)
    assert not list(tmp_path.iterdir())


def test_fit_checkpoint_path_of_other_file_type_raises(tmp_path):
    (tmp_path / "notes").write_text("unrelated content")
    with pytest.raises(ValueError, match="not a fastmb checkpoint"):
        Recommender(epochs=1).fit(make_small_dataset(), checkpoint=tmp_path / "notes")


def test_warm_start_reuses_plan_and_skips_evaluation():
    data = synthetic.shop(2000, 500, 120_000)
    source_model = Recommender(dim=8, epochs=8).fit(data)
    warm_model = Recommender(dim=8).fit(data, from_model=source_model, evaluate=True)
    assert not warm_model.report.overall
    assert (len(warm_model.curve), warm_model.fitted.epochs, warm_model.fitted.second_stage) == (
        2,
        8,
        source_model.fitted.second_stage,
    )
    with pytest.raises(ValueError, match="dim=8"):
        Recommender().fit(make_small_dataset(), from_model=source_model)


@pytest.mark.parametrize(
    "make_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_fit_ignores_caller_grad_and_autocast_modes(make_context):
    def fit_and_recommend():
        return (
            Recommender("cascade-chcf", dim=8, epochs=1).fit(make_small_dataset()).recommend([1, 2])
        )

    with make_context():
        actual = fit_and_recommend()
    pd.testing.assert_frame_equal(actual, fit_and_recommend())


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "bpr"},
        {"dim": 0},
        {"dropout": 1},
        {"epochs": 1.5},
        {"layers": (1, -1)},
        {"alpha": float("nan")},
        {"history": "no"},
        {"device": "gpu"},
        {"lr": 1},
    ],
)
def test_recommender_invalid_setting_raises_with_its_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        Recommender(**settings)


def test_recommender_without_events_or_fit_raises():
    with pytest.raises(ValueError, match="no events"):
        Recommender().fit(make_dense_interactions(buy=[[0]]))
    with pytest.raises(RuntimeError, match="not been fitted"):
        Recommender().recommend()


def test_fit_second_stage_runs_after_model_is_freed(monkeypatch):
    models, live_counts = weakref.WeakSet(), []

    def build_tracked_model(*args, build_model=pipeline.build_model):
        models.add(model := build_model(*args))
        return model

    def count_models_before(function):
        return lambda *args: live_counts.append(len(models)) or function(*args)

    monkeypatch.setattr(pipeline, "build_model", build_tracked_model)
    for name in ("select_second_stage", "store_scores"):
        monkeypatch.setattr(pipeline, name, count_models_before(getattr(pipeline, name)))
    source = Recommender(dim=8, epochs=1).fit(make_small_dataset())
    Recommender(dim=8, epochs=1).fit(make_small_dataset(), from_model=source)
    assert len(live_counts) >= 3
    assert not any(live_counts)
