import dataclasses
import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest

import tribes_jax
from tribes_jax import envs
from tribes_jax.errors import InputError


def test_listing_the_worlds_does_not_import_jax():
    code = "import sys, tribes_jax.envs.tribes.settings; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_version_is_the_installed_one():
    assert tribes_jax.__version__ == importlib.metadata.version("tribes-jax")
    assert not hasattr(tribes_jax, "version")


def test_settings_reach_the_world_as_plain_python_values():
    env = tribes_jax.make(" Tribes", size=np.int64(5), flip_chance=1, individual_weights=[0, 1, 0.5, 0.5])
    assert (env.settings.size, env.individual_weights) == (5, (0.0, 1.0, 0.5, 0.5))
    assert (type(env.settings.size), type(env.settings.flip_chance)) == (int, float)
    assert env.settings.world().settings == env.settings
    assert tribes_jax.make("tribes", individual_weights=0.3).individual_weights == (0.3,) * 4


@pytest.mark.parametrize("kind", envs.SETTINGS.values())
def test_every_setting_has_help_and_limits(kind):
    for field in dataclasses.fields(kind):
        assert field.metadata["help"], field.name
        if type(field.default) in (int, float):
            assert field.metadata["low"] <= field.default <= field.metadata["high"], field.name


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tribe", {}, "no world 'tribe'. Did you mean tribes"),
        ("chess", {}, "Choose from .*tribes"),
        ("tribes", {"sise": 9}, "no setting 'sise'. Did you mean size"),
        ("tribes", {"size": 9.5}, "'size' has 9.5; give a whole number"),
        ("tribes", {"size": "9"}, "give a whole number"),
        ("tribes", {"units": True}, "give a whole number"),
        ("tribes", {"size": None}, "give a whole number"),
        ("tribes", {"size": 1}, "env.size is 1; it must be from 2 to 1024"),
        ("tribes", {"flip_chance": float("nan")}, "env.flip-chance is nan"),
        ("tribes", {"individual_weights": "0.5"}, "give a sequence"),
        ("tribes", {"individual_weights": [0.5, 0.5]}, "give 4, one for each faction"),
        ("tribes", {"individual_weights": [0, 0, 0, 2]}, "from 0 to 1"),
        ("tribes", {"start_energy": 25}, r"start-energy \(25\) is more than --env.max-energy"),
        ("tribes", {"symbols_shown": 9}, r"symbols-shown \(9\) is more than --env.symbols"),
        ("tribes", {"gift": 6}, "raise --env.give-above to 5"),
    ],
)
def test_bad_input_gets_its_cause_and_cure(name, settings, message):
    with pytest.raises(InputError, match=message):
        tribes_jax.make(name, **settings)
