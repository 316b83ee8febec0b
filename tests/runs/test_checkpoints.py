import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tribes_jax.errors import InputError
from tribes_jax.runs.checkpoints import (
    DamagedCheckpoint,
    arrays_to_state,
    digest,
    load_checkpoint,
    save_checkpoint,
    state_to_arrays,
)


def state_on(devices, seed):
    banks = {"mlp.up": {"a": np.random.default_rng(seed).normal(size=(4, 300)).astype(np.float32)}}
    state = {"banks": banks, "optimizer": optax.adam(1.0).init(banks), "update": jnp.int32(seed)}
    return jax.device_put(state, NamedSharding(Mesh(jax.devices()[:devices], "data"), PartitionSpec()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "7"
    save_checkpoint(path, state_to_arrays(state_on(4, seed=7)))
    return path


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_it_restores_on_any_number_of_devices(saved, devices):
    restored, expected = arrays_to_state(load_checkpoint(saved), state_on(devices, 0)), state_on(devices, 7)
    assert jax.tree.structure(restored) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(restored), jax.tree.leaves(expected), strict=True):
        assert np.array_equal(ours, theirs) and ours.sharding == theirs.sharding


def test_what_does_not_fit_is_named(saved):
    arrays, like = load_checkpoint(saved), state_on(1, 0)
    with pytest.raises(ValueError, match="it lacks key"):
        arrays_to_state(arrays, like | {"key": like["update"]})
    with pytest.raises(ValueError, match="it also has key"):
        arrays_to_state(arrays | {"key": np.zeros(2)}, like)
    with pytest.raises(ValueError, match=r"its update is int32\[2\], not int32\[\]"):
        arrays_to_state(arrays | {"update": np.zeros(2, np.int32)}, like)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.unlink(), lambda path: path.write_bytes(b"")]
)
def test_damage_to_any_file_is_noticed_or_harmless(saved, tmp_path, damage):
    expected, noticed = digest(load_checkpoint(saved)), []
    files = sorted(
        (path for path in saved.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    for number, file in enumerate(files):
        copy = shutil.copytree(saved, tmp_path / str(number))
        damage(copy / file.relative_to(saved))
        try:
            assert digest(load_checkpoint(copy)) == expected
        except DamagedCheckpoint:
            noticed.append(file)
    assert files[-1] in noticed  # the largest holds the weights


def test_a_newer_format_asks_for_an_upgrade(saved, tmp_path):
    stamp = shutil.copytree(saved, tmp_path / "7") / "_CHECKPOINT_METADATA"
    stored = json.loads(stamp.read_text())
    stored["custom_metadata"]["format_version"] = 2
    stamp.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="Upgrade"):
        load_checkpoint(stamp.parent)
