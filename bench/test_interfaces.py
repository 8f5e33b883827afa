"""Every `Recommender` method and every command, on generated shops with string ids."""

import functools
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy.sparse import eye_array

from bench.timing import FASTMB_LABEL, time_call
from fastmb import Recommender, read_events
from fastmb.data import synthetic
from tests.factories import recommend_live

SHOP_SIZES = {"small": (3100, 1700, 130_000), "large": (47_000, 19_000, 1_900_000)}
EPOCHS = 5
K = 10
CHUNK_ROWS = 1024  # of the baselines' score matrices
QUICK = {"rounds": 3, "seconds_per_round": 0.05}


class Shop(NamedTuple):
    """A generated log, whose last 3% of events are in `new_log` and the rest in `old_log`."""

    name: str
    old_log: pd.DataFrame
    new_log: pd.DataFrame


@pytest.fixture(scope="module", params=["small", pytest.param("large", marks=pytest.mark.long)])
def shop(request):
    log = synthetic.to_event_frame(synthetic.shop(*SHOP_SIZES[request.param], seed=5))
    old_count = int(0.97 * len(log))
    return Shop(f"{request.param} shop", log[:old_count], log[old_count:])


@pytest.fixture(scope="module")
def fit_model(shop, device):
    """A cached function from `history` to a fitted model and the seconds of its fit."""

    @functools.cache
    def fit_model(history):
        model = Recommender(epochs=EPOCHS, history=history, device=device)
        data = read_events(shop.old_log)
        return model, time_call(lambda: model.fit(data, progress=False), device)

    return fit_model


@pytest.fixture
def model(fit_model):
    return fit_model(True)[0]


@pytest.fixture
def plain_model(fit_model):
    """A model with no second stage, whose results plain PyTorch can reproduce."""
    return fit_model(False)[0]


def record_fit(compare, title, model, seconds):
    epoch_seconds = sum({record.stage: record.seconds for record in model.curve}.values())
    compare.record_times(title, {FASTMB_LABEL: [seconds], "its epochs alone": [epoch_seconds]})


def rank_with_torch(query_ids, query_vectors, item_ids, item_vectors, excluded_pairs):
    """Return each query's top `K` items as a frame. `excluded_pairs` is a SciPy CSR matrix."""
    lists = []
    for start in range(0, len(query_ids), CHUNK_ROWS):
        scores = query_vectors[start : start + CHUNK_ROWS] @ item_vectors.T
        scores[excluded_pairs[start : start + CHUNK_ROWS].nonzero()] = -torch.inf
        lists.append(scores.topk(K))
    scores, items = (torch.cat(parts).cpu().numpy().ravel() for parts in zip(*lists, strict=True))
    ids = pd.DataFrame({"query": query_ids.repeat(K), "item": item_ids[items]}, dtype=object)
    return ids.assign(score=scores)


@pytest.mark.parametrize("history", [True, False])
def test_fit_time(compare, shop, fit_model, history):
    model, seconds = fit_model(history)
    assert model.curve[-1].loss < model.curve[-EPOCHS].loss
    record_fit(compare, f"fit, {shop.name}: {EPOCHS} epochs, {history=}", model, seconds)


def test_fit_from_model_time(compare, shop, model, device):
    new_model, data = Recommender(epochs=2, device=device), read_events(shop.new_log)
    seconds = time_call(lambda: new_model.fit(data, from_model=model, progress=False), device)
    assert set(new_model.fitted.users.ids) == {*shop.old_log.user_id, *shop.new_log.user_id}
    record_fit(compare, f"fit with from_model, {shop.name}: 2 epochs", new_model, seconds)


@pytest.mark.parametrize("method", ["save", "load"])
def test_model_file_time(compare, shop, model, device, tmp_path, method):
    model.save(path := tmp_path / "shop.model")
    torch.save(tensors := safetensors.torch.load(path.read_bytes()), tmp_path / "tensors.pt")
    assert Recommender.load(path, device=device).recommend().equals(model.recommend())
    function, baseline = {
        "save": (lambda: model.save(path), lambda: torch.save(tensors, tmp_path / "tensors.pt")),
        "load": (
            lambda: Recommender.load(path, device=device),
            lambda: torch.load(tmp_path / "tensors.pt"),
        ),
    }[method]
    title = f"{method}, {shop.name}: {path.stat().st_size / 1e6:,.0f} MB"
    compare(title, function, {f"torch.{method} of its tensors": baseline}, **QUICK)


@pytest.mark.parametrize("scope", ["one user", "every user"])
def test_recommend_options_time(compare, shop, model, scope):
    user_ids, item_ids = model.fitted.users.ids, model.fitted.items.ids
    rng = np.random.default_rng(0)
    users = shop.new_log.user_id.iloc[:1].tolist() if scope == "one user" else None
    filtered_users = user_ids if users is None else np.array(users)
    pairs = pd.DataFrame({"user": filtered_users.repeat(20)})
    pairs["item"] = rng.choice(item_ids, len(pairs))
    events = shop.new_log if users is None else shop.new_log[shop.new_log.user_id.isin(users)]
    variants = {
        "block of 5 items": {"block": rng.choice(item_ids, 5)},
        "allow of half the items": {"allow": item_ids[::2]},
        "block of 20 items per user": {"block": pairs},
        "allow of 20 items per user": {"allow": pairs},
        f"{len(events):,} fresh events": {"events": events},
        "explain": {"explain": True},
        "k = 100": {"k": 100},
    }
    calls = {}
    for label, options in variants.items():
        calls[label] = functools.partial(model.recommend, users, **options)
        assert calls[label]().equals(recommend_live(model, users, **options)), label
    rounds = {"rounds": 1} if users is None else QUICK
    compare(f"recommend, {shop.name}: {scope}", lambda: model.recommend(users), calls, **rounds)


@pytest.mark.parametrize("scope", ["one user", "every user"])
def test_recommend_without_history_time(compare, shop, plain_model, scope):
    fitted, purchases = plain_model.fitted, read_events(shop.old_log)["buy"]
    user_index, ranker = pd.Index(fitted.users.ids, dtype=object), fitted.ranker
    users = fitted.users.ids[:1] if scope == "one user" else fitted.users.ids

    def run_torch():
        rows = user_index.get_indexer(users)
        vectors = ranker.user_vectors[rows]
        return rank_with_torch(
            users, vectors, fitted.items.ids, ranker.item_vectors, purchases[rows]
        )

    run_fastmb = functools.partial(plain_model.recommend, users)
    np.testing.assert_allclose(run_fastmb().score, run_torch().score, atol=1e-5)
    title = f"recommend, {shop.name}: {scope}, history=False"
    compare(title, run_fastmb, {"pandas, matmul and topk": run_torch}, **QUICK)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_recommend_to_file_time(compare, shop, model, tmp_path, suffix):
    path, lists = tmp_path / f"fastmb.{suffix}", model.recommend()
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    file_format, options = suffix, {"index": False}
    if suffix == "jsonl":
        file_format, options = "json", {"orient": "records", "lines": True}
    assert model.recommend_to_file(path) == len(lists)
    actual = getattr(pd, f"read_{file_format}")(path, **options if suffix == "jsonl" else {})
    pd.testing.assert_frame_equal(actual, lists, check_dtype=False)

    def run_pandas():
        getattr(model.recommend(), f"to_{file_format}")(tmp_path / "pandas", **options)

    title, baselines = f"recommend_to_file, {shop.name}: {suffix}", {"pandas": run_pandas}
    compare(title, lambda: model.recommend_to_file(path), baselines, **QUICK)


@pytest.mark.parametrize("scope", ["one user", "every user"])
def test_score_time(compare, shop, model, plain_model, scope):
    (user_ids, user_vectors), (item_ids, item_vectors) = (
        plain_model.user_vectors(),
        plain_model.item_vectors(),
    )
    user_index, item_index = (pd.Index(ids, dtype=object) for ids in (user_ids, item_ids))
    lists = model.recommend(user_ids[0], 200) if scope == "one user" else model.recommend()
    users, items = lists.user, lists.item

    def run_numpy():
        rows, columns = user_index.get_indexer(users), item_index.get_indexer(items)
        return np.einsum("nd,nd->n", user_vectors[rows], item_vectors[columns])

    np.testing.assert_allclose(plain_model.score(users, items), run_numpy(), atol=1e-5)
    np.testing.assert_array_equal(model.score(users, items), lists.score)
    baselines = {"pandas and einsum": run_numpy, "history=True": lambda: model.score(users, items)}
    title = f"score, {shop.name}: {scope}, {len(lists):,} pairs, history=False"
    compare(title, lambda: plain_model.score(users, items), baselines, **QUICK)


@pytest.mark.parametrize("scope", ["one item", "every item"])
def test_similar_items_time(compare, shop, model, scope):
    item_ids, unit_vectors = model.fitted.items.ids, F.normalize(model.fitted.ranker.item_vectors)
    queries = item_ids[:1] if scope == "one item" else item_ids
    self_pairs = eye_array(len(queries), len(item_ids), format="csr")
    run_torch = functools.partial(
        rank_with_torch, queries, unit_vectors[: len(queries)], item_ids, unit_vectors, self_pairs
    )
    run_fastmb = functools.partial(model.similar_items, queries)
    np.testing.assert_allclose(run_fastmb().score, run_torch().score, atol=1e-5)
    baselines = {"matmul and topk": run_torch}
    compare(f"similar_items, {shop.name}: {scope}", run_fastmb, baselines, **QUICK)


@pytest.mark.parametrize("method", ["user_vectors", "item_vectors"])
def test_vectors_time(compare, shop, model, method):
    vectors, function = getattr(model.fitted.ranker, method).cpu(), getattr(model, method)
    np.testing.assert_array_equal(function().vectors, vectors)
    compare(f"{method}, {shop.name}", function, {"a copy": vectors.clone}, **QUICK)


def test_evaluate_time(compare, shop, model):
    test, columns = read_events(shop.new_log), ["user_id", "item_id"]
    old, new = (log[log.event_type == "buy"][columns] for log in (shop.old_log, shop.new_log))
    new = new[new.user_id.isin(model.fitted.users.ids)]
    purchases = pd.MultiIndex.from_frame(new).difference(pd.MultiIndex.from_frame(old))

    def compute_hit_rate():
        users = purchases.get_level_values(0).unique()
        lists = model.recommend(users)
        is_hit = pd.MultiIndex.from_frame(lists[["user", "item"]]).isin(purchases)
        return lists.user[is_hit].nunique() / len(users)

    actual = model.evaluate(test).overall["model"][f"hr@{K}"].value
    assert actual == pytest.approx(compute_hit_rate(), abs=1e-3)
    baselines = {"recommend and pandas: 1 method, 1 metric": compute_hit_rate}
    compare(f"evaluate, {shop.name}: 5 methods", lambda: model.evaluate(test), baselines, **QUICK)


# Each command's arguments, and text that its output must have.
COMMANDS = {
    "--help": "recommend",
    "doctor": "Instruction set",
    "demo": "Recommendations:",
    f"train old.csv -o new.model --epochs {EPOCHS}": "Saved new.model",
    "train new.csv -o new.model --from-model shop.model": "Added the log",
    "evaluate shop.model new.csv": "item neighbors",
    "recommend shop.model --users u1": "u1,sku-",
    "recommend shop.model -o lists.csv": "Wrote {user_rows:,} rows",
    "recommend shop.model --block sku-1 --explain -o lists.csv": "Wrote {user_rows:,} rows",
    "similar shop.model -o similar.csv": "Wrote {item_rows:,} rows",
    "vectors shop.model users -o users.parquet": "Wrote {num_users:,} rows",
}


@pytest.fixture(scope="module")
def shop_directory(shop, fit_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("shop")
    shop.old_log.to_csv(directory / "old.csv", index=False)
    shop.new_log.to_csv(directory / "new.csv", index=False)
    fit_model(True)[0].save(directory / "shop.model")
    return directory


@pytest.fixture(scope="module")
def torch_import_times(device):
    command = [sys.executable, "-c", "import torch"]
    return [time_call(lambda: subprocess.check_call(command), device) for _ in range(3)]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_time(compare, shop, model, shop_directory, torch_import_times, device, command):
    if " " not in command and not shop.name.startswith("small"):
        pytest.skip("the command reads no shop")
    num_users, num_items = model.fitted.ranker.pairs.shape
    expected = COMMANDS[command].format(
        num_users=num_users, user_rows=K * num_users, item_rows=K * num_items
    )

    def run_command():
        arguments = [sys.executable, "-m", "fastmb", *command.split()]
        options = {"cwd": shop_directory, "stderr": subprocess.STDOUT, "text": True}
        assert expected in subprocess.check_output(arguments, **options)

    times = {FASTMB_LABEL: [time_call(run_command, device)], "import torch": torch_import_times}
    compare.record_times(f"fastmb {command}" + f" ({shop.name})" * (" " in command), times)
