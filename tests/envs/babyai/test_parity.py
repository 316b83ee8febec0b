"""Step by step against minigrid."""

import collections
import itertools

import jax
import numpy as np
import pytest
from minigrid.core.world_object import Ball, Box, Door, Key
from minigrid.envs.babyai.core import verifier

from scripts.make_babyai_tasks import benchmark_env
from tests.envs.babyai import reference
from tribes_jax.envs.babyai import dynamics, view
from tribes_jax.envs.babyai.engine import BabyAI
from tribes_jax.envs.babyai.mission import MAX_WORDS, WORDS, mission_text, mission_words
from tribes_jax.envs.babyai.names import COLOURS, Action
from tribes_jax.envs.babyai.state import FULL, NOWHERE

ENGINE = BabyAI("GoToLocal", FULL)
CHUNK = 32
BUSY = np.array([3, 3, 6, 3, 2, 3, 1]) / 21  # action odds under which things get moved about


@jax.jit
def play_chunk(states, actions):
    """The engine's step beside the bare one, which does not stop at the episode's end."""

    def tick(states, action):
        stepped, timestep = ENGINE.step(None, states[0], action)
        bare = dynamics.advance(states[1], action)
        seen = (timestep.obs.image, timestep.obs.direction, *timestep[1:])
        bare_seen = (view.image(bare), bare.direction, dynamics.reward(bare), bare.terminated, bare.truncated)
        return (stepped, bare), (seen, bare_seen)

    return jax.lax.scan(tick, states, actions)


def compare(env, actions, past_the_end=0):
    """Plays both sides from the present state of `env`. Returns counts of what happened."""
    state = ENGINE.from_minigrid(env)
    np.testing.assert_array_equal(ENGINE.observe(state).image, env.gen_obs()["image"])
    played, expected, end = [], [], None
    for action in actions:
        obs, *outcome, _ = env.step(action)
        played.append(action)
        expected.append((obs["image"], obs["direction"], *outcome))
        if end is None and any(outcome[1:]):
            end = len(played)
        if end is not None and len(played) >= end + past_the_end:
            break
    if not played:
        return collections.Counter()

    states, chunks = (state, state), []
    for chunk in np.array(played + [Action.DONE] * (-len(played) % CHUNK), np.int32).reshape(-1, CHUNK):
        states, seen = play_chunk(states, chunk)
        chunks.append(jax.device_get(seen))
    sides = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
    columns = [np.array(column) for column in zip(*expected, strict=True)]
    for ours, length in zip(sides, (end or len(played), len(played)), strict=True):
        for name, mine, theirs in zip(
            ("image", "direction", "reward", "end", "limit"), ours, columns, strict=True
        ):
            equal = np.abs(mine[:length].astype(float) - theirs[:length]) < 1e-6
            assert equal.all(), f"{name} at step {np.argwhere(~equal)[0, 0]} of {env.mission!r}: {played}"

    *_, reward, terminated, truncated = expected[(end or len(played)) - 1]
    ending = "success" if reward else "failure" if terminated else "limit" if truncated else "unfinished"
    return collections.Counter({"steps": end or len(played), ending: 1})


def random_actions(rng, steps, odds=None):
    return rng.choice(len(Action), steps, p=odds).tolist()


def play_level(level, seed, steps):
    """One episode by the bot, one at random, and one that the bot starts and chance takes over."""
    rng, env = np.random.default_rng(seed), reference.make(level, 3 * seed)
    assert ENGINE.mission_text(reference.state_of(env)) == env.mission
    has_bot = hasattr(env, "instrs")
    counts = compare(env, itertools.islice(reference.bot(env) if has_bot else (), steps))
    counts += compare(reference.reset(env, 3 * seed + 1), random_actions(rng, steps))
    reference.reset(env, 3 * seed + 2)
    start = itertools.islice(reference.bot(env) if has_bot else (), int(rng.integers(steps // 5)))
    return counts + compare(env, itertools.chain(start, random_actions(rng, steps, BUSY)))


def test_all_96_levels_and_empty_briefly():
    assert len(reference.BABYAI_IDS) == 96
    counts = sum((play_level(level, 0, 16) for level in reference.GYM_IDS), collections.Counter())
    assert counts["steps"] > 3000
    assert counts["success"] > 40


def test_the_step_limit():
    assert compare(reference.make("GoToObj"), [Action.DONE] * 70, 3) == {"steps": 64, "limit": 1}


@pytest.mark.slow
def test_all_96_levels_over_200_000_steps():
    counts = collections.Counter()
    for seed, level in itertools.product(range(1, 8), reference.BABYAI_IDS):
        counts += play_level(level, seed, 300)
    print(counts)
    assert counts["steps"] >= 200_000
    assert counts["success"] > 500 and counts["failure"] > 10 and counts["limit"] > 100


def crowded_room(rng):
    """A small room of look-alikes, doors and a full box, with a mission from the whole grammar."""
    env = reference.make("GoToObjMazeS4R2", int(rng.integers(1000)), room_size=5, max_steps=10_000)
    env.agent_pos, colours = (2, 2), ("red", "grey")
    for x, y in itertools.product(range(1, 4), repeat=2):
        kind = (None, None, None, Ball, Key, Box)[rng.integers(6)]
        thing = kind(str(rng.choice(colours))) if kind and (x, y) != (2, 2) else None
        if kind is Box and thing:
            thing.contains = (None, Key("red"))[rng.integers(2)]
        if thing:
            thing.cur_pos = (x, y)
        env.grid.set(x, y, thing)
    for place in ((4, 2), (2, 4)):
        env.grid.set(*place, Door(str(rng.choice(colours)), is_locked=rng.random() < 0.3))

    def descriptor(*kinds):
        for _ in range(100):
            options = (kinds, (None, *colours), (None, None, None, None, *verifier.LOC_NAMES))
            made = verifier.ObjDesc(*(choices[rng.integers(len(choices))] for choices in options))
            # Walls may match, but too many would outgrow the arrays for which the tests are compiled.
            if 0 < len(made.find_matching_objs(env)[0]) < 14:
                return made
        return verifier.ObjDesc(None, None, "front")

    def leaf():
        things, strict = ("ball", "key", "box", None), rng.random() < 0.4
        return (
            lambda: verifier.GoToInstr(descriptor(*things, "door")),
            lambda: verifier.PickupInstr(descriptor(*things), strict),
            lambda: verifier.OpenInstr(descriptor("door"), strict),
            lambda: verifier.PutNextInstr(descriptor(*things), descriptor(*things, "door"), strict),
        )[rng.integers(4)]()

    def stage():
        return verifier.AndInstr(leaf(), leaf()) if rng.random() < 0.4 else leaf()

    sequence = (None, verifier.BeforeInstr, verifier.AfterInstr)[rng.integers(3)]
    env.instrs = sequence(stage(), stage(), rng.random() < 0.4) if sequence else stage()
    env.instrs.reset_verifier(env)
    env.mission = env.instrs.surface(env)
    return env


def meddling(env, rng):
    """Mostly an action that does something, and seldom one that leaves the room."""
    for _ in range(CHUNK):
        ahead = env.grid.get(*env.front_pos)
        if ahead is None:
            useful = [Action.FORWARD, Action.DROP if env.carrying else Action.FORWARD]
        elif ahead.can_pickup() and not env.carrying:
            useful = [Action.PICKUP] * 2
        else:
            useful = [Action.TOGGLE] * (ahead.type == "door")
        options = list(Action) if rng.random() < 0.15 else [*useful, Action.LEFT]
        yield int(rng.choice(options))


@pytest.mark.parametrize("episodes", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_the_whole_grammar_taken_over_at_any_point_and_played_past_its_end(episodes):
    rng, counts, words = np.random.default_rng(episodes), collections.Counter(), jax.jit(mission_words)
    for _ in range(episodes):
        env = crowded_room(rng)
        mission = reference.state_of(env).mission
        assert mission_text(mission) == env.mission
        assert [WORDS[word] for word in words(mission).tolist() if word] == env.mission.replace(
            ",", " ,"
        ).split()
        for _ in range(4):
            outcome = compare(env, meddling(env, rng), past_the_end=CHUNK)
            counts += outcome
            if not outcome["unfinished"]:
                break
    print(counts)
    assert counts["success"] > episodes / 5 and counts["failure"] > episodes / 20


def test_the_longest_sentence_fits():
    mission = reference.state_of(reference.make("PutNextLocal")).mission
    longest = jax.tree.map(np.full_like, mission, type(mission)(4, 0, 6, 0, 3, 0, 1, 0))
    assert len(mission_text(longest).replace(",", " ,").split()) == MAX_WORDS
    assert jax.jit(mission_words)(longest).all()


@pytest.mark.parametrize(
    "name", ["MiniGrid-DoorKey-5x5-v0", "MiniGrid-LavaGapS5-v0", "MiniGrid-FourRooms-v0"]
)
def test_other_minigrid_levels_without_rules_of_their_own(name):
    rng = np.random.default_rng(0)
    counts = sum(
        (compare(reference.make(name, seed), random_actions(rng, 100, BUSY)) for seed in range(3)),
        collections.Counter(),
    )
    assert counts["failure"] > 0 if "Lava" in name else counts["steps"] > 100


def test_a_locked_door_stops_the_agent_and_opens_only_to_its_own_key():
    env = reference.make("UnlockPickup")
    x, y = env.get_room(0, 0).door_pos[0]
    door = env.grid.get(x, y)
    env.grid.set(x - 1, y, None)
    wrong = next(colour for colour in COLOURS if colour != door.color)
    for carried, ends_at in (
        (None, x - 1),
        (Key(wrong), x - 1),
        (Ball(door.color), x - 1),
        (Key(door.color), x),
    ):
        env.agent_pos, env.agent_dir, env.carrying = (x - 1, y), 0, carried
        compare(env, [Action.FORWARD, Action.TOGGLE, Action.FORWARD])
        assert env.agent_pos[0] == ends_at


def test_the_bot_is_stopped_where_it_would_replan_for_ever():
    env = reference.make("UnlockToUnlock", 1234)
    assert compare(env, reference.bot(env))["success"] == 0
    assert env.step_count < env.max_steps


def test_opening_the_right_first_door_fails_only_by_the_rule_of_minigrid_2_3_0():
    env = benchmark_env(60)
    state, advance = ENGINE.from_minigrid(env), reference.quick_jit(dynamics.advance, static_argnums=2)
    for action in reference.bot(env):
        env.step(action)
        if action == Action.TOGGLE:
            break
        state = advance(state, action, False)
    now, then = (advance(state, int(Action.TOGGLE), old_rule) for old_rule in (False, True))
    assert now.done.tolist() == then.done.tolist() == [True, False, False, False]
    assert (bool(now.failed), bool(then.failed)) == (False, True)


def test_objects_in_view_are_those_that_minigrid_shows():
    in_view, shown = reference.quick_jit(lambda state: view.objects_in_view(state, view.view(state) != 0)), 0
    env = reference.make("BossLevel", 5)
    for action in itertools.islice(reference.bot(env), 60):
        image, state = env.step(action)[0]["image"], reference.state_of(env)
        places = [
            x != NOWHERE and env.relative_coords(x, y)
            for x, y in zip(state.objects.x, state.objects.y, strict=True)
        ]
        expected = [bool(place and place != (3, 6) and image[place][0]) for place in places]
        assert in_view(state).tolist() == expected
        shown += sum(expected)
    assert shown > 60
