import json
import os

import pytest
import safetensors.torch
import torch

from fastmb.storage import tensor_file
from fastmb.storage.files import inherit_permissions, write_atomically


@pytest.mark.parametrize(("file_type", "version"), [("model", 1), ("model", 2), ("checkpoint", 3)])
def test_read_tensors_any_changed_byte_raises(tmp_path, file_type, version):
    path = tmp_path / "file"
    tensor_file.write_tensors(path, file_type, version, {"epochs": 3}, {"a": torch.arange(3)})
    metadata, tensors = tensor_file.read_tensors(path, file_type, version)
    assert metadata == {"epochs": 3, "version": version}
    assert tensors["a"].tolist() == [0, 1, 2]
    original = path.read_bytes()
    for index, byte in enumerate(original):
        for new_byte in {byte ^ 1, byte ^ 32, 0, ord("1"), ord("\t")} - {byte}:
            with path.open("rb+") as file:
                file.write(original[:index] + bytes([new_byte]) + original[index + 1 :])
            with pytest.raises(ValueError, match=r"corrupt|not a fastmb"):
                tensor_file.read_tensors(path, file_type, version)


def test_read_tensors_changed_last_byte_of_large_file_raises(tmp_path):
    tensor_file.write_tensors(path := tmp_path / "file", "model", 2, {}, {"a": torch.ones(2**18)})
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match="checksum does not match"):
        tensor_file.read_tensors(path, "model", 2)


def test_read_tensors_without_checksum_accepts_only_version_1_model(tmp_path):
    def read_file(file_type, version):
        header = json.dumps({"kind": file_type, "version": version, "info": {}})
        safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "file", {"fastmb": header})
        return tensor_file.read_tensors(tmp_path / "file", file_type, 2)

    assert read_file("model", 1)[0] == {"version": 1}
    for file_type, version in [("model", 2), ("model", 0), ("checkpoint", 1)]:
        with pytest.raises(ValueError, match="no checksum"):
            read_file(file_type, version)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_write_atomically_new_file_inherits_input_permissions(tmp_path, mode):
    (source := tmp_path / "source").touch()
    default_mode = source.stat().st_mode
    source.chmod(mode)
    with inherit_permissions([source, os.devnull]), write_atomically(tmp_path / "new") as temp_path:
        assert temp_path.parent.stat().st_mode & 0o077 == 0
    assert (tmp_path / "new").stat().st_mode & 0o055 == default_mode & mode & 0o055
    (tmp_path / "later").touch()
    assert (tmp_path / "later").stat().st_mode == default_mode
