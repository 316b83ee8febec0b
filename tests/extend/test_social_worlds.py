"""A user's world can use local credit and positive signalling."""

import jax.numpy as jnp
import pytest

from tests.extend.own_features import Lookout, first_state
from tests.jobs.running import read, train
from tribes_jax import InputError
from tribes_jax.config.presets import load_config
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.extend import Channel, ChooseWorld, check_world
from tribes_jax.methods.choose.build import fitted_to_world

LOOKOUT, WALK = (f"tests.extend.own_features:{name}" for name in ("Lookout", "Walk"))


def changed(**members):
    return type("Changed", (Lookout,), members)()


def test_the_critic_is_told_the_secret_and_where_units_are():
    world = wrap_rules(Lookout(), "Lookout")
    privileged, state = world.privileged_state(), first_state(world)
    state = state._replace(game=state.game | {"safe": jnp.int32(1)})
    assert (privileged.sizes, privileged.read(state).tolist()) == ((2,), [[1], [1]])
    assert privileged.positions(state).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"secrets": "left"}, "2 to 256 distinct strings"),
        ({"secrets": ("left", "left")}, "2 to 256 distinct strings"),
        ({"secrets": ()}, "Give both, or neither"),
        ({"secret": ChooseWorld.secret}, "Give both, or neither"),
        ({"secret": lambda self, state: 0.5}, r"secret\(\) gives float32"),
        ({"secret": lambda self, state: jnp.zeros(2, int)}, r"secret\(\) has the shape \(2,\)"),
        ({"positions": lambda self, state: jnp.arange(2)}, r"it must be \(2, 1\)"),
        ({"positions": lambda self, state: jnp.zeros((2, 2))}, r"positions\(\) gives float32"),
        ({"channels": Channel(1, (1,), True)}, "a tuple of Channel"),
        ({"channels": (Channel(2, (1,), True),)}, "question, from 0 to 1"),
        ({"channels": (Channel(1, 1, True),)}, "a tuple of distinct facts"),
        ({"channels": (Channel(1, (1,), True), Channel(1, (0,), False))}, "its own question"),
    ],
)
def test_a_wrong_member_is_named(members, cause):
    with pytest.raises(InputError, match=cause):
        wrap_rules(changed(**members), "Changed")


def test_a_secret_out_of_range_is_a_fault():
    with pytest.raises(AssertionError, match=r"secret\(\) takes a value outside 0 to 1"):
        check_world(changed(secret=lambda self, state: state["safe"] + 2))


def test_a_run_drops_the_settings_that_its_world_cannot_serve_and_says_so():
    def fitted(name):
        warnings = []
        config = fitted_to_world(load_config("tribes-tiny-social", {"env.name": name}), warnings.append)
        return warnings, (config.critic.credit_radius, config.loss.signalling, config.loss.message_entropy)

    assert fitted(LOOKOUT) == fitted("tribes") == ([], (1, 0.6, 0.03))
    warnings, values = fitted(WALK)
    assert values == (None, 0, None) and len(warnings) == 3
    assert warnings[0] == "--critic.credit-radius has no effect, since this world has no positions."


@pytest.mark.slow
def test_a_lookout_learns_a_code_and_its_partner_learns_to_follow_it(tmp_path):
    flags = "--config tribes-tiny-social --rollout.worlds 256 --rollout.shared-noise 0 --optim.minibatches 4"
    flags += " --updates 40 --eval.episodes 256 --model.revision v2"
    assert train(*flags.split(), "--env.name", LOOKOUT, "--out", tmp_path) == 0
    last = read(tmp_path / "evaluation-0040.json")
    assert last["metrics"]["success"]["mean"] > 0.9
    assert list(last["teams"]["policy"]["dictionary"]["say"]["say A"]) == list(Lookout.secrets)
