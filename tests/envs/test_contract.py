"""What every world promises the trainer."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tribes_jax import envs

WORLDS = 3
# BabyGrid is played only by the small learners, and has its contract in its own tests.
SMALL = {
    "tribes": {},
    "babyai": {"level": ("GoToLocalS6N3",), "max_turns": 4},
    "diplomacy": {"phases": 3, "opponents": ("random",)},
}


@pytest.fixture(
    scope="module",
    params=[name if name == "tribes" else pytest.param(name, marks=pytest.mark.slow) for name in SMALL],
)
def env(request):
    return envs.SETTINGS[request.param](**SMALL[request.param]).world()


@pytest.fixture(scope="module")
def step(env):
    traces = []

    def counted(key, state):
        traces.append(None)
        return env.step(key, state, env.random_action(jax.random.fold_in(key, 1), state))

    jitted = jax.jit(counted)
    return jitted, traces


@pytest.fixture(scope="module")
def episodes(env):
    """[worlds, ticks + 2] states and timesteps of random play, which so runs past its end."""

    def episode(key):
        def tick(carry, key):
            action = env.random_action(jax.random.fold_in(key, 1), carry[0])
            following = env.step(key, carry[0], action)
            return following, following

        return jax.lax.scan(tick, env.reset(key), tick_keys(env, key))[1]

    return jax.device_get(jax.jit(jax.vmap(episode))(world_keys()))


def world_keys():
    return jax.random.split(jax.random.key(0), WORLDS)


def tick_keys(env, key):
    return jax.random.split(jax.random.fold_in(key, 1), env.ticks + 2)


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


def assert_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def test_it_describes_itself(env):
    assert type(env.settings) is envs.SETTINGS[env.name]
    assert env.version >= 1
    assert set(env.players) <= set(env.settings.players)
    assert len(env.individual_weights) == len(set(env.teams)) == len(env.teams)


@pytest.mark.parametrize("x64", [False, True])
def test_reset_and_step_give_the_same_types(env, x64):
    with jax.enable_x64(x64):
        key = jax.random.key(0)
        state, timestep = jax.eval_shape(lambda key: env.reset(key), key)
        stepped = jax.eval_shape(lambda state: env.step(key, state, env.random_action(key, state)), state)
    assert types(stepped) == types((state, timestep))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(stepped))


def test_shapes_follow_the_protocol(env):
    key, units = jax.random.key(0), len(env.teams) * env.team_size
    state, timestep = jax.eval_shape(env.reset, key)
    assert {leaf.shape[0] for leaf in jax.tree.leaves(timestep.obs)} == {units}
    assert types(timestep.obs.alive) == ((units,), bool, False)
    assert types(timestep.reward) == ((units,), jnp.float32, False)
    assert types(timestep.terminated) == types(timestep.truncated) == ((), bool, False)

    wording = env.wording()
    assert types(jax.eval_shape(env.facts, timestep.obs)) == ((units, len(wording.phrases)), jnp.uint8, False)
    actions = [jax.eval_shape(player, key, timestep.obs) for player in env.players.values()]
    for action in [*actions, jax.eval_shape(env.random_action, key, state)]:
        assert types(action) == ((units, len(wording.questions)), jnp.int32, False)
    for score in jax.eval_shape(env.scores, timestep).values():
        assert types(score) == ((len(env.teams),), jnp.float32, False)


def test_one_world_at_a_time_equals_vmap_and_scan_and_is_traced_once(env, step, episodes):
    jitted, traces = step
    key = world_keys()[1]
    state, _ = jax.jit(env.reset)(key)
    for tick, tick_key in enumerate(tick_keys(env, key)):
        state, timestep = jitted(tick_key, state)
        batched = jax.tree.map(lambda leaf, tick=tick: leaf[1, tick], episodes)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), (state, timestep), batched)
    assert len(traces) == 1


def test_a_cond_can_choose_between_reset_and_step(env, step):
    key, other = world_keys()[:2]
    state, _ = jax.jit(env.reset)(other)
    either = jax.jit(lambda restart: jax.lax.cond(restart, lambda k, _: env.reset(k), step[0], key, state))
    assert_equal(either(True), jax.jit(env.reset)(key))
    assert_equal(either(False), step[0](key, state))


def test_an_episode_ends_in_time_and_then_stays_as_it_is(env, episodes):
    states, timesteps = episodes
    assert not (timesteps.terminated & timesteps.truncated).any()
    done = timesteps.terminated | timesteps.truncated
    assert done[:, env.ticks - 1 :].all()
    for world, end in enumerate(done.argmax(axis=1)):
        assert not timesteps.reward[world, end + 1 :].any()
        for leaf in jax.tree.leaves((states, timesteps.terminated, timesteps.truncated, timesteps.obs.alive)):
            assert (leaf[world, end:] == leaf[world, end]).all()
        for leaf in jax.tree.leaves(timesteps.obs):  # the last tick's may also tell what that tick scored
            assert (leaf[world, end + 1 :] == leaf[world, end + 1]).all()
    past_the_end = jax.tree.map(lambda leaf: leaf[0, -1], timesteps)
    if env.name != "tribes":  # whose survivors stay alive, and whose scores are summed over `ticks` only
        assert not any(score.any() for score in env.scores(past_the_end).values())


def test_different_keys_give_different_worlds(episodes):
    firsts = [[leaf[world, 0] for leaf in jax.tree.leaves(episodes[0])] for world in range(WORLDS)]
    for left, right in itertools.combinations(firsts, 2):
        assert not all(map(np.array_equal, left, right))


def test_random_actions_cover_every_option_and_no_more(env):
    state, start = jax.jit(env.reset)(jax.random.key(0))
    actions = jax.jit(jax.vmap(env.random_action, (0, None)))(jax.random.split(jax.random.key(1), 200), state)
    for column, question in enumerate(env.wording().questions):
        answers, on_offer = np.asarray(actions)[..., column], range(question.size)
        if question.menu:
            answers, on_offer = (
                answers[:, 0],
                np.flatnonzero(env.facts(start.obs)[0, np.array(question.menu)]),
            )
        assert np.unique(answers).tolist() == list(on_offer)
