import os
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict

from trainmark import InputError
from trainmark.data.weights.reading import load_exactly, locate_weights, read_weights, write_weights

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match="could execute code"):
        read_weights(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("contents", [b"", b"<html>", b"PK\x03\x04 cut off", b"version https://"])
def test_a_damaged_file_is_named(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=name):
        read_weights(tmp_path / name)


def test_wrappers_are_removed(tmp_path):
    torch.save({"state_dict": {"module._orig_mod.bias": torch.ones(1)}}, tmp_path / "a.pth")
    assert list(read_weights(locate_weights(tmp_path / "a.pth"))[0]) == ["bias"]


TABLE = {"layer1.0.weight": torch.arange(3.0), "fc.bias": torch.ones(2)}


def renamed(change):
    return {change(name): tensor for name, tensor in TABLE.items()}


@pytest.mark.parametrize(
    "saved",
    [
        {"state_dict": TABLE, "args": Namespace(lr=0.1, data=Path("/a")), "top1": np.float64(1)},
        {"model_state_dict": TABLE, "optimizer_state_dict": {"state": {}}, "losses": np.ones(2)},
        {"state_dict": renamed(lambda name: f"model.{name}"), "epoch": 3},
        {"anything": TABLE, "options": SimpleNamespace(lr=0.1), "empty": {}},
        {"model": TABLE, "model_ema": renamed(str.upper)},
        renamed(lambda name: name.replace("layer1.", "layer1._orig_mod.")),
        renamed(lambda name: f"net.module.{name}".replace(".0.", ".0._checkpoint_wrapped_module.")),
    ],
)
def test_weights_as_training_scripts_save_them(tmp_path, saved):
    torch.save(saved, tmp_path / "a.ckpt")
    torch.testing.assert_close(read_weights(tmp_path / "a.ckpt")[0], TABLE)


def test_two_candidates_are_not_guessed_between(tmp_path):
    torch.save({"teacher": TABLE, "student": TABLE}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="several tables of tensors: teacher, student"):
        read_weights(tmp_path / "a.pt")


def test_our_own_files_keep_a_models_prefix(tmp_path):
    write_weights({"model.bias": torch.ones(1)}, tmp_path / "a.safetensors")
    assert list(read_weights(tmp_path / "a.safetensors")[0]) == ["model.bias"]


def test_weights_in_parts_as_the_hubs_library_writes_them(tmp_path):
    save_torch_state_dict(TABLE, tmp_path, max_shard_size=12)
    first, _ = sorted(tmp_path.glob("*.safetensors"))
    torch.testing.assert_close(read_weights(locate_weights(tmp_path))[0], TABLE)
    first.write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{first.name} is a Git LFS pointer"):
        read_weights(locate_weights(tmp_path))
    first.unlink()
    with pytest.raises(InputError, match=f"lacks {first.name}"):
        read_weights(locate_weights(tmp_path))


def test_an_lfs_pointer_is_called_one(tmp_path):
    (tmp_path / "pytorch_model.bin").write_text(LFS_POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        locate_weights(tmp_path)


def test_tensors_that_do_not_fit_are_listed():
    tensors = {"weight": torch.ones(3, 3), "extra": torch.ones(1)}
    with pytest.raises(InputError, match=r"missing: bias; unexpected: extra; wrong shape: weight"):
        load_exactly(torch.nn.Linear(2, 2), tensors, "file")


def test_a_mistyped_file_is_not_looked_up_on_the_hub():
    with pytest.raises(InputError, match="does not exist"):
        locate_weights("weights/resnet.pth")
