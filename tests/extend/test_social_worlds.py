"""A user's world can use positive signalling."""

import jax.numpy as jnp
import pytest

from tests.extend.own_features import Lookout, first_state
from tests.jobs.running import read, train
from tribes_jax import InputError
from tribes_jax.config.presets import load_config
from tribes_jax.envs.own.settings import wrap_rules
from tribes_jax.extend import Channel, ChooseWorld, check_world
from tribes_jax.methods.choose.build import checked_loss, warn_of_untrained_speech

LOOKOUT, WALK = (f"tests.extend.own_features:{name}" for name in ("Lookout", "Walk"))


def changed(**members):
    return type("Changed", (Lookout,), members)()


def test_the_critic_is_told_the_secret():
    world = wrap_rules(Lookout(), "Lookout")
    privileged, state = world.privileged_state(), first_state(world)
    state = state._replace(game=state.game | {"safe": jnp.int32(1)})
    assert (privileged.sizes, privileged.read(state).tolist()) == ((2,), [[1], [1]])


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"secret_names": "left"}, "2 to 256 distinct strings"),
        ({"secret_names": ("left", "left")}, "2 to 256 distinct strings"),
        ({"secret_index": ChooseWorld.secret_index}, "must say which holds"),
        ({"secret_index": lambda self, state: 0.5}, r"secret_index\(\) gives float32"),
        ({"secret_index": lambda self, state: jnp.zeros(2, int)}, r"secret_index\(\) has the shape \(2,\)"),
        ({"message_channels": Channel(1, (1,), True)}, "a tuple of Channel"),
        ({"message_channels": (Channel(2, (1,), True),)}, "question, from 0 to 1"),
        ({"message_channels": (Channel(1, 1, True),)}, "a tuple of distinct facts"),
        ({"message_channels": (Channel(1, (1,), True), Channel(1, (0,), False))}, "its own question"),
    ],
)
def test_a_wrong_member_is_named(members, cause):
    with pytest.raises(InputError, match=cause):
        wrap_rules(changed(**members), "Changed")


def test_a_secret_out_of_range_is_a_fault():
    with pytest.raises(AssertionError, match=r"secret_index\(\) takes a value outside 0 to 1"):
        check_world(changed(secret_index=lambda self, state: state["safe"] + 2))


def test_a_setting_that_the_world_cannot_serve_is_refused_with_its_cure():
    def checked(name, **settings):
        return checked_loss(load_config("tribes-tiny-social", {"env.name": name, **settings}))

    assert checked(LOOKOUT).loss.signalling
    with pytest.raises(InputError, match=r"no speech .* Give --loss.signalling 0"):
        checked(WALK)
    checked(WALK, **{"loss.signalling": "0"})


class NoSecret(Lookout):
    secret_names = ()


def test_speech_is_never_left_untrained_in_silence():
    def warnings(name, **settings):
        found = []
        config = load_config("tribes-tiny-social", {"env.name": name, "loss.signalling": "0", **settings})
        warn_of_untrained_speech(config, found.append)
        return found

    with pytest.raises(InputError, match=r"no secret .* Give --loss.signalling 0 --critic.speech-scale 0.3"):
        checked_loss(load_config("tribes-tiny-social", {"env.name": f"{__name__}:NoSecret"}))
    (warning,) = warnings("tribes")
    assert "speech is not trained. Give --critic.speech-scale 0.3" in warning
    assert not warnings(WALK)
    for cure in ({"critic.speech_scale": "0.3"}, {"loss.signalling": "0.6"}, {"critic.enabled": "false"}):
        assert not warnings("tribes", **cure)


def test_a_world_may_turn_its_hooks_off_and_use_the_plain_words_for_its_own_members():
    privileged = wrap_rules(changed(secret_names=(), secret=3, channels=2), "Changed").privileged_state()
    assert privileged.sizes == (1,)


@pytest.mark.slow
def test_a_lookout_learns_a_code_and_its_partner_learns_to_follow_it(tmp_path):
    flags = "--config tribes-tiny-social --rollout.worlds 256 --rollout.shared-noise 0 --optim.minibatches 4"
    flags += " --updates 120 --eval.episodes 256 --model.revision v2"
    assert train(*flags.split(), "--env.name", LOOKOUT, "--out", tmp_path) == 0
    last = read(tmp_path / "evaluation-0120.json")
    assert last["metrics"]["success"]["mean"] > 0.9
    assert list(last["teams"]["policy"]["dictionary"]["say"]["say A"]) == list(Lookout.secret_names)
