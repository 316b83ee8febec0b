"""A `ChooseWorld` as a `World`: the wrapper counts ticks, fixes dtypes and freezes a finished world."""

import os
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.own import limits, messages
from tribes_jax.envs.own.rules import ChooseWorld, Observation
from tribes_jax.envs.protocol import FAULT, PrivilegedState, TimeStep, Wording, World
from tribes_jax.envs.spec import EnvSpec, load
from tribes_jax.errors import InputError

MOST_OPTIONS, MOST_PHRASES = 256, 65_535  # a rollout keeps answers in 8 bits, and facts in at most 16


class State(NamedTuple):
    game: Any  # the rules' own
    tick: jax.Array
    terminated: jax.Array
    fault: jax.Array  # the first so far: 0 for none, or 1 + its index in `OwnWorld.faults`


class Seen(NamedTuple):
    alive: jax.Array
    facts: jax.Array
    scores: dict[str, jax.Array]  # [units], and 0 but in the tick that ends the episode


class OwnWorld(World):
    def __init__(self, rules: ChooseWorld, name: str) -> None:
        self.rules, self.name, self._label = rules, name, type(rules).__name__
        self.spec = limits.spec(rules, name, self._viewer)
        self.version = limits.count(rules, "version", 2**31)
        self.ticks = limits.count(rules, "ticks", 1_000_000)
        self.team_size = limits.count(rules, "team_size", 65_536)
        self.teams = limits.names(rules, "teams", rules.teams)
        if not self.teams:
            raise InputError(f"{self._label} needs one team or more.")
        self.individual_weights = limits.individual_weights(rules, len(self.teams))
        self._units = len(self.teams) * self.team_size
        self._wording = _checked(rules.wording(), f"{self._label}.wording()")
        self._privileged_sizes = limits.privileged_sizes(rules)
        self._secrets, self._channels = messages.secrets(rules), messages.channels(rules, self._wording)
        self._action_shape = (self._units, len(self._wording.questions))
        scripted = {**rules.scripted()}
        scripted.setdefault("random", self._answer_at_random)
        names = limits.names(rules, "scripted", scripted)
        self.players = {name: partial(self._play, name, scripted[name]) for name in names}
        try:
            jax.eval_shape(self._try_once)  # so that a wrong shape is reported before any weights are read
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
            raise InputError(
                f"{_users_line(error)} needs a plain Python value, but compiled code has only arrays. Use "
                "jnp.where in place of `if`, and a jnp.array in place of a list that is indexed."
            ) from None

    def reset(self, key: jax.Array) -> tuple[State, TimeStep]:
        game = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), self.rules.start(key))
        state = State(game, jnp.int32(0), jnp.bool(False), jnp.int32(0))
        return self._with_timestep(state, jnp.zeros(self._units, jnp.float32), jnp.bool(False))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[State, TimeStep]:
        result: Any = self.rules.advance(key, state.game, jnp.asarray(action))
        if type(result) is not tuple or len(result) != 3:
            raise InputError(f"{self._label}.advance() must return three things: state, reward, over.")
        game = self._like(state.game, result[0])
        reward = self._shaped(result[1], (self._units,), "advance()'s reward", or_scalar=True)
        over = self._shaped(result[2], (), "advance()'s third result").astype(bool)
        playing = ~self._is_over(state)
        after = State(game, state.tick + 1, over, state.fault)
        after = jax.tree.map(partial(jnp.where, playing), after, state)
        return self._with_timestep(after, jnp.where(playing, reward, 0).astype(jnp.float32), playing)

    def random_action(self, key: jax.Array, state: State) -> jax.Array:
        return self._answer_at_random(key, self._observe(state.game))

    def scores(self, timestep: TimeStep) -> dict[str, jax.Array]:
        by_unit = {"reward": timestep.reward, **timestep.obs.scores}
        return {name: score.reshape(len(self.teams), -1).mean(axis=1) for name, score in by_unit.items()}

    def wording(self) -> Wording:
        return self._wording

    def facts(self, obs: Seen) -> jax.Array:
        """A value that the narrow type cannot hold becomes its largest, and so stays out of range."""
        narrow = np.iinfo(np.min_scalar_type(max(map(len, self._wording.phrases))))
        return jnp.minimum(obs.facts.astype(jnp.uint32), narrow.max).astype(narrow.dtype)

    def privileged_state(self) -> PrivilegedState:
        def read(state: State) -> jax.Array:
            secret = jnp.full((self._units, 1), self._secret(state.game))
            return jnp.concatenate([secret, self._privileged(state.game)], axis=1).astype(jnp.uint8)

        sizes = len(self._secrets) or 1, *self._privileged_sizes
        return PrivilegedState(sizes, read, self._channels, self._secrets)

    def measures(self, state: State, action: jax.Array, next_state: State) -> Mapping[str, jax.Array]:
        return self._by_unit("measures", self.rules.measures(state.game, action, next_state.game))

    def _by_unit(self, method: str, given: Mapping[str, Any]) -> dict[str, jax.Array]:
        return {
            name: self._shaped(given[name], (self._units,), f"{method}()[{name!r}]", or_scalar=True)
            for name in limits.names(self.rules, method, given)
        }

    def _viewer(self) -> Any:
        return load(EnvSpec.viewer)(lambda state: self.rules.render(state.game))

    def _privileged(self, game: Any) -> jax.Array:
        given, shape = self.rules.privileged_state(game), (self._units, len(self._privileged_sizes))
        what = "privileged_state(), with a column for each of privileged_sizes,"
        return self._shaped(given, shape, what) if np.size(given) or shape[1] else jnp.zeros(shape, int)

    def _secret(self, game: Any) -> jax.Array:
        if not self._secrets:
            return jnp.int32(0)
        if (index := self.rules.secret_index(game)) is None:
            raise InputError(f"{self._label} has secret_names, so secret_index() must say which holds.")
        index = self._shaped(index, (), "secret_index()")
        if jnp.issubdtype(index.dtype, jnp.floating):
            raise InputError(f"{self._label}.secret_index() gives {index.dtype}; give a whole number.")
        return index.astype(jnp.int32)

    def _try_once(self) -> None:
        key = jax.random.key(0)
        state, timestep = self.reset(key)
        for player in self.players.values():
            action = player(key, timestep.obs)
        self.measures(state, action, self.step(key, state, action)[0])
        limits.known_scores(self.spec, timestep.obs.scores.keys() - {FAULT})

    def _is_over(self, state: State) -> jax.Array:
        return state.terminated | (state.tick >= self.ticks)

    def _with_timestep(self, state: State, reward: jax.Array, played: jax.Array) -> tuple[State, TimeStep]:
        (alive, facts), over = self._observe(state.game), self._is_over(state)
        own, alive = self._by_unit("scores", self.rules.scores(state.game)), alive & ~over
        scores = {name: jnp.where(played & over, own[name], 0).astype(jnp.float32) for name in own}
        found = self._find_fault(state.game, alive, facts, reward, scores)
        fault = jnp.where(state.fault > 0, state.fault, found)
        scores[FAULT] = jnp.full(self._units, jnp.where(played & over, fault, 0), jnp.float32)
        timestep = TimeStep(Seen(alive, facts, scores), reward, state.terminated, over & ~state.terminated)
        return state._replace(fault=fault), timestep

    def _find_fault(
        self,
        game: Any,
        alive: jax.Array,
        facts: jax.Array,
        reward: jax.Array,
        scores: dict[str, jax.Array],
    ) -> jax.Array:
        """Compiled code cannot raise, so it gives a number for the host to look up."""
        sizes, found = np.array([len(own) for own in self._wording.phrases]), {}
        outside = (alive[:, None] & ((facts < 0) | (facts >= sizes))).any(axis=0)
        floats = {"advance()'s reward": reward, **{f"scores()[{n!r}]": scores[n] for n in scores}}
        for what, values in floats.items():
            found[f"{what} is not finite"] = ~jnp.isfinite(values).all()
        privileged, secret, last = self._privileged(game), self._secret(game), len(self._secrets) - 1
        if self._secrets:
            found[f"secret_index() takes a value outside 0 to {last}"] = (secret < 0) | (secret > last)
        for number, (column, size) in enumerate(zip(privileged.T, self._privileged_sizes, strict=True)):
            what = f"privileged_state() takes a value outside 0 to {size - 1} in column {number}"
            found[what] = (alive & ((column < 0) | (column >= size))).any()
        if menu := self._wording.questions[0].menu:
            empty = alive & (facts[:, np.array(menu)] == 0).all(axis=1)
            found["observe() gives a unit that decides nothing on its menu"] = empty.any()
        ranges = (f"observe()'s fact {n} takes a value outside 0 to {top}" for n, top in enumerate(sizes - 1))
        self.faults = tuple(f"{self._label}.{text}." for text in (*ranges, *found))
        happened = jnp.concatenate([outside, jnp.stack(list(found.values()))])
        return jnp.where(happened.any(), 1 + jnp.argmax(happened), 0).astype(jnp.int32)

    def _observe(self, game: Any) -> Observation:
        seen, shape = self.rules.observe(game), (self._units, len(self._wording.phrases))
        if not isinstance(seen, Observation):
            raise InputError(f"{self._label}.observe() must return an Observation(alive, facts).")
        alive = self._shaped(seen.alive, shape[:1], "observe()'s alive", or_scalar=True)
        facts = self._shaped(seen.facts, shape, "observe()'s facts")
        if jnp.issubdtype(facts.dtype, jnp.floating):
            raise InputError(f"{self._label}.observe()'s facts are {facts.dtype}; give numbers of phrases.")
        return Observation(alive.astype(bool), facts.astype(jnp.int32))

    def _play(self, name: str, player: Callable, key: jax.Array, obs: Any) -> jax.Array:
        action = player(key, Observation(obs.alive, obs.facts))
        return self._shaped(action, self._action_shape, f"scripted()[{name!r}]'s action").astype(jnp.int32)

    def _answer_at_random(self, key: jax.Array, obs: Observation) -> jax.Array:
        questions = self._wording.questions
        if menu := questions[0].menu:
            on_offer = jnp.where(obs.facts[:, None, np.array(menu)] != 0, 0, -jnp.inf)
            return jax.random.categorical(key, on_offer).astype(jnp.int32)
        sizes = np.array([question.size for question in questions], np.int32)
        return jax.random.randint(key, self._action_shape, 0, sizes, jnp.int32)

    def _shaped(self, value: Any, shape: tuple[int, ...], what: str, or_scalar: bool = False) -> jax.Array:
        array = jnp.asarray(value)
        if array.shape != shape and not (or_scalar and array.shape == ()):
            raise InputError(f"{self._label}.{what} has the shape {array.shape}; it must be {shape}.")
        return jnp.broadcast_to(array, shape)

    def _like(self, before: Any, after: Any) -> Any:
        """`lax.scan` needs each state to have the first one's shapes and dtypes. Integers are cast."""

        def kinds(tree: Any) -> Any:
            def kind(leaf: Any) -> str:
                dtype = jnp.result_type(leaf)
                return f"{'int' if jnp.issubdtype(dtype, jnp.integer) else dtype}{list(jnp.shape(leaf))}"

            return jax.tree.map(kind, tree)

        if kinds(before) != kinds(after):
            raise InputError(
                f"{self._label}.start() gives the state {kinds(before)}, and advance() gives {kinds(after)}. "
                "Make their shapes and dtypes the same."
            )
        return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), before, after)


def _users_line(error: Exception) -> str:
    libraries = tuple(str(Path(file).parent) + os.sep for file in (jax.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}, line {own[-1].lineno}," if own else "The world"


def _checked(wording: Wording, label: str) -> Wording:
    """The validated wording, with tuples in place of any other sequences."""

    def texts(given: Any, what: str, least: int, most: int) -> tuple[str, ...]:
        found = () if isinstance(given, str) else tuple(given)
        if isinstance(given, str) or not least <= len(found) <= most or set(map(type, found)) - {str}:
            raise InputError(f"{label}: {what} must be a tuple of {least} to {most:,} strings.")
        return found

    if not isinstance(wording, Wording) or not wording.phrases or not wording.questions:
        raise InputError(f"{label} must be a Wording with at least one fact and one question.")
    phrases = tuple(texts(own, f"fact {n}", 1, MOST_PHRASES) for n, own in enumerate(wording.phrases))
    questions = []
    for question in wording.questions:
        menu, what = tuple(question.menu), f"the options of {question.name!r}"
        options = texts(question.options, what, *((0, 0) if menu else (2, MOST_OPTIONS)))
        widths = set(np.diff(menu))
        spaced = len(widths) == 1 and 1 <= min(widths) <= menu[0]
        if menu and not (spaced and menu[-1] < len(phrases) and len(menu) <= MOST_OPTIONS):
            raise InputError(
                f"{label}: a menu is 2 to {MOST_OPTIONS} evenly spaced numbers of facts, with a fact before "
                f"its first entry. It is {menu}."
            )
        questions.append(question._replace(options=options, menu=menu))
    rules = (wording.rules,) if isinstance(wording.rules, str) else wording.rules
    return Wording(texts(rules, "the rules", 0, MOST_PHRASES), phrases, tuple(questions))
