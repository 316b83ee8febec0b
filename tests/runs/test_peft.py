import errno
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.runs.made_up import TEAMS, make_run, quick_export, read
from tribes_jax.errors import RunError
from tribes_jax.runs.peft import write_snapshot
from tribes_jax.runs.tensor_files import read_tensors, write_tensors
from tribes_models.base import find_base

SHAPE = find_base("tiny").shape


def test_a_snapshot_needs_no_device_and_is_written_once(tmp_path):
    banks = make_run(tmp_path)
    with jax.transfer_guard("disallow_explicit"):
        write_snapshot(tmp_path, 3, banks, SHAPE, TEAMS)
    folder = tmp_path / "adapters/step_3"
    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    assert written[folder / "STABLE"] == max(written.values())
    assert sorted(path.name for path in (folder / "faction_3").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "pointer_head.safetensors",
    ]
    write_snapshot(tmp_path, 3, banks, SHAPE, TEAMS)
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_a_full_disk_leaves_no_part_of_a_snapshot(tmp_path, monkeypatch):
    banks, room = make_run(tmp_path), iter(range(5))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(RunError, match="No space left"):
        write_snapshot(tmp_path, 3, banks, SHAPE, TEAMS)
    assert not list((tmp_path / "adapters").iterdir())


def test_vllm_gets_both_members_of_each_packed_pair_and_the_long_prefix(tmp_path):
    make_run(tmp_path / "run", {"lora.targets": ["in_proj_qkv", "in_proj_a", "up_proj"]})
    bank = quick_export(tmp_path / "run", tmp_path / "vllm", "vllm") / "adapters/faction_0"
    tensors = load_file(bank / "adapter_model.safetensors")
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in tensors)
    for trained, partner in (
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_a", "in_proj_b"),
        ("up_proj", "gate_proj"),
    ):
        names = [name for name in tensors if f".{trained}." in name]
        assert names and all(tensors[name].any() for name in names)
        assert not any(tensors[name.replace(trained, partner)].any() for name in names)
        assert {trained, partner} <= set(read(bank / "adapter_config.json")["target_modules"])


def test_a_transposed_array_is_written_as_it_reads(tmp_path):
    tensor = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write_tensors(tmp_path / "t.safetensors", {"t": tensor})
    assert np.array_equal(read_tensors(tmp_path / "t.safetensors")["t"], tensor)
