import errno
from dataclasses import replace
from unittest import mock

import pytest

from fastmb import Recommender, cli
from fastmb.data import synthetic
from fastmb.storage import tensor_file
from fastmb.training import checkpoint
from fastmb.training.checkpoint import compute_fingerprint
from tests.factories import make_interactions, make_small_dataset


def test_fingerprint_depends_on_ids():
    def compute_digest(user_id, item_id):
        return compute_fingerprint(make_interactions([(user_id, item_id, "buy")]))

    assert compute_digest("alice", "x") == compute_digest("ALICE".lower(), "x")
    assert len({compute_digest("a", "x"), compute_digest("b", "x"), compute_digest("a", "y")}) == 3


def test_fingerprint_depends_on_source_model_weights():
    data = make_small_dataset()
    fitted = Recommender(dim=8, epochs=1, history=False).fit(data).fitted
    modified = replace(fitted, weights=fitted.weights | {"head": fitted.weights["head"] + 1})
    digests = [
        compute_fingerprint(data, source_model=source_model)
        for source_model in (fitted, replace(fitted), modified, None)
    ]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_train_command_failed_save_keeps_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "WRITE_INTERVAL_FACTOR", 0)
    monkeypatch.chdir(tmp_path)
    synthetic.to_event_frame(make_small_dataset()).to_csv("events.csv", index=False)
    args = ["train", "events.csv", "--output=model", "--dim=8", "--epochs=2"]
    with (
        mock.patch.object(Recommender, "save", side_effect=OSError(errno.ENOSPC, "disk full")),
        pytest.raises(OSError, match="disk full"),
    ):
        cli.app(args, standalone_mode=False)
    assert (tmp_path / "model.checkpoint").exists()

    with mock.patch("fastmb.models.base.Model.train_epoch") as train_epoch:
        cli.app([*args, "--resume"], standalone_mode=False)
    train_epoch.assert_not_called()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.csv", "model"]


def test_resume_rejects_version_1_checkpoint(tmp_path):
    path = tmp_path / "checkpoint"
    tensor_file.write_tensors(path, "checkpoint", 1, {"job": "0123"}, {})
    with pytest.raises(ValueError, match="older fastmb"):
        Recommender(epochs=1).fit(make_small_dataset(), checkpoint=path, resume=True)


def test_checkpoint_is_owner_only_and_corruption_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_WRITE_INTERVAL_SECONDS", 0)
    path, data = tmp_path / "checkpoint", make_interactions([("a", "x", "buy"), ("b", "y", "buy")])
    recommender = Recommender(dim=8, epochs=1, history=False)
    recommender.fit(data, checkpoint=path, keep_checkpoint=True)
    assert path.stat().st_mode & 0o777 == 0o600
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ValueError, match=r"checksum.*run without resume"):
        recommender.fit(data, checkpoint=path, resume=True)
    recommender.fit(data, checkpoint=path)
    assert not path.exists()
