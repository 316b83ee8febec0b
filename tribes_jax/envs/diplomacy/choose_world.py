"""No-press Diplomacy as a `World`: each unit of the trained powers picks an order, and bots play the rest."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tribes_jax.envs.diplomacy import bots, choose_text, menus, rules
from tribes_jax.envs.diplomacy.board import CENTRES_TO_WIN, HERE, NOBODY, POWERS
from tribes_jax.envs.diplomacy.legal import legal_mask
from tribes_jax.envs.diplomacy.saved_game import game_record, phase_record
from tribes_jax.envs.diplomacy.settings import MOST_LEGAL_ORDERS, START_CENTERS, DiplomacySettings
from tribes_jax.envs.diplomacy.state import Phase, Report, State, all_hold, count_by_power
from tribes_jax.envs.diplomacy.submenus import entry_bounds
from tribes_jax.envs.protocol import Player, PrivilegedState, TimeStep, Wording, World

_LAST_ANSWER = 255  # an action is stored in one byte
_BUCKETS = 16


class GameState(NamedTuple):
    board: State
    report: Report  # of the phase before
    level: jax.Array  # [] int32: the ticks that this phase has had
    # [units] int32: a unit's menu covers `size` of its legal orders, from number `first` on.
    first: jax.Array
    size: jax.Array
    bot_key: jax.Array  # key data, so that a scripted player aims for one order in all ticks of a phase


class Observation(NamedTuple):
    """A "unit" is anything that takes an order: a unit on the board, a dislodged one or a build site."""

    alive: jax.Array  # [units] bool
    facts: jax.Array  # [units, facts] uint8
    place: jax.Array  # [units] int32: a province, or -1
    game: GameState  # the same for each unit; only the bots read it
    centers_added: jax.Array  # [units] float32: sums to the power's centres over an episode


class DiplomacyChoices(World):
    """A phase takes a tick for each level of menus. In the last, a bot may answer past the menu's end."""

    name, spec = "diplomacy", DiplomacySettings.world_spec
    version = 1

    def __init__(self, settings: DiplomacySettings) -> None:
        self.settings, self._powers = settings, np.array(settings.learners, np.int32)
        self.teams = tuple(settings.team_of_seat.values())
        self.team_of_seat, self.competitive = settings.team_of_seat, len(self.teams) > 1
        self.individual_weights = (1.0,) * len(self.teams)  # every unit gets its power's reward
        self.ticks_per_action = levels = settings.levels
        self.ticks = settings.phases * levels
        # There are at least three phases to a year, and each winter adds at most one unit per home centre.
        homes = max(START_CENTERS[power] for power in settings.learners)
        self.team_size = min(CENTRES_TO_WIN - 1, homes * (1 + settings.phases // 3))
        self._capacities = [min(settings.menu_size**n, MOST_LEGAL_ORDERS) for n in reversed(range(levels))]
        seated = settings.seating()
        self._bots = [seated[n].kind if n in seated else "hold" for n in range(len(POWERS))]
        self.players: Mapping[str, Player] = {
            name: partial(self._answer_as, bot) for name, bot in reversed(list(bots.BOTS.items()))
        }

    def reset(self, key: jax.Array) -> tuple[GameState, TimeStep]:
        nothing_yet = Report(all_hold(), jnp.zeros(len(HERE), jnp.uint8))
        game = self._new_phase(key, *jax.tree.map(jnp.asarray, (rules.start(), nothing_yet)))
        return game, self._timestep(game, *jnp.zeros((2, len(self.teams))))

    def step(self, key: jax.Array, game: GameState, action: jax.Array) -> tuple[GameState, TimeStep]:
        state, playing = game.board, ~self._over(game.board)
        places, answers, bounds = self._places(state), action[:, 0], self._bounds(game)
        entry = jnp.minimum(answers, self.settings.menu_size - 1)[:, None]
        start, stop = (jnp.take_along_axis(bounds, entry + n, axis=1)[:, 0] for n in (0, 1))
        deciding, last = self._deciding(game), game.level == self.ticks_per_action - 1
        first = game.first + deciding * jnp.where(last, answers, start)
        deeper = game._replace(level=game.level + 1, first=first, size=deciding * (stop - start))

        own = menus.Menus(legal_mask(state)).pick(jnp.maximum(places, 0), first)
        orders = menus.with_orders(bots.bot_orders(key, state, self._bots), places, own)
        adjudicated = self._new_phase(key, *rules.advance(state, orders))
        after = rules.choose(playing, rules.choose(last, adjudicated, deeper), game)
        had, has = (count_by_power(each.board.centre)[self._powers] for each in (game, after))
        reward = sum(self.settings.phase_reward(np.array(START_CENTERS)[self._powers], had, has).values())
        added = has - jnp.where(state.played == 0, 0, had)
        return after, self._timestep(after, reward * (playing & last), added * last)

    def random_action(self, key: jax.Array, game: GameState) -> jax.Array:
        # Each level draws anew among the orders that are left, so every legal order is as likely.
        return self._entries(game, jax.random.randint(key, game.size.shape, 0, game.size, jnp.int32))

    def scores(self, timestep: TimeStep) -> dict[str, jax.Array]:
        size = self.team_size
        return {"reward": timestep.reward[::size], "centers": timestep.obs.centers_added[::size]}

    def wording(self) -> Wording:
        return choose_text.wording(
            self.settings.menu_size, submenus=self.ticks_per_action > 1, hints=self.settings.menu_hints
        )

    def facts(self, obs: Observation) -> jax.Array:
        return obs.facts

    def privileged_state(self) -> PrivilegedState:
        phases = self.settings.phases

        def of_power(state: State, power: jax.Array) -> jax.Array:
            centres, units = (count_by_power(owners)[power] for owners in (state.centre, state.owner))
            taking = (state.owner == power) & choose_text.wanted_centres(state, power)
            left = (phases - state.played) * (_BUCKETS - 1) // max(phases, _BUCKETS - 1)
            return jnp.minimum(jnp.stack([0, left, state.phase, centres, units, taking.sum()]), _BUCKETS - 1)

        def read(game: GameState) -> jax.Array:
            columns = jax.vmap(partial(of_power, game.board))(jnp.array(self._powers))
            return jnp.repeat(columns.astype(jnp.uint8), self.team_size, axis=0)

        return PrivilegedState((1, _BUCKETS, len(Phase), _BUCKETS, _BUCKETS, _BUCKETS), read)

    def saved_game(self, games: Sequence[GameState]) -> dict[str, Any]:
        """From all the states of an episode, on the host."""
        games = games[:: self.ticks_per_action]
        phases = [phase_record(before.board, after.report) for before, after in pairwise(games)]
        return game_record([*phases, phase_record(games[-1].board)])

    def _new_phase(self, key: jax.Array, state: State, report: Report) -> GameState:
        places = self._places(state)
        count = jnp.where(places >= 0, menus.Menus(legal_mask(state)).counts[places], 0)
        bot_key = jax.random.key_data(jax.random.fold_in(key, len(bots.BOTS)))
        return GameState(state, report, jnp.int32(0), jnp.zeros_like(count), count, bot_key)

    def _places(self, state: State) -> jax.Array:
        """[units]"""
        return jax.vmap(lambda power: menus.places(state, power, self.team_size))(self._powers).ravel()

    def _bounds(self, game: GameState) -> jax.Array:
        return entry_bounds(game.size, self.settings.menu_size, jnp.int32(self._capacities)[game.level])

    def _deciding(self, game: GameState) -> jax.Array:
        return game.size > jnp.minimum(game.level, 1)

    def _over(self, state: State) -> jax.Array:
        return (state.winner != NOBODY) | (state.played >= self.settings.phases)

    def _timestep(self, game: GameState, rewards: jax.Array, centers_added: jax.Array) -> TimeStep:
        """`rewards` and `centers_added` are [teams]."""
        state, places, bounds = game.board, self._places(game.board), self._bounds(game)
        over, won = self._over(state), state.winner != NOBODY
        numbers = game.first[:, None] + bounds[:, :-1]
        offered = menus.Menus(legal_mask(state)).pick(jnp.maximum(places, 0)[:, None], numbers)
        by_team = (
            own.reshape(len(self.teams), -1, *own.shape[1:]) for own in (places, offered, jnp.diff(bounds))
        )
        facts = jax.vmap(partial(choose_text.facts, state, hints=self.settings.menu_hints))(
            jnp.array(self._powers), *by_team
        )
        rewards, added = (
            jnp.repeat(own.astype(jnp.float32), self.team_size) for own in (rewards, centers_added)
        )
        obs = Observation(
            self._deciding(game) & ~over,
            facts.reshape(len(places), -1),
            places,
            jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(places), *leaf.shape)), game),
            added,
        )
        return TimeStep(obs, rewards, won, over & ~won)

    def _answer_as(self, bot: bots.Bot, key: jax.Array, obs: Observation) -> jax.Array:
        return self._answers(bot, key, jax.tree.map(lambda leaf: leaf[0], obs.game))

    def _answers(self, bot: bots.Bot, key: jax.Array, game: GameState) -> jax.Array:
        """[units, 1] the entries that lead to the bot's orders, or the nearest where none does any more."""
        state, places = game.board, jnp.maximum(self._places(game.board), 0)
        action = bot(jax.random.wrap_key_data(game.bot_key) if self.ticks_per_action > 1 else key, state)
        number = menus.Menus(legal_mask(state)).number(state, places, action[places]) - game.first
        return self._entries(game, jnp.clip(number, 0, jnp.maximum(game.size - 1, 0)))

    def _entries(self, game: GameState, number: jax.Array) -> jax.Array:
        """[units, 1] the entry of each unit's menu that covers its order `number`, counted from `first`."""
        entry = (self._bounds(game)[:, 1:] <= number[:, None]).sum(axis=1)
        last = game.level == self.ticks_per_action - 1
        return jnp.minimum(jnp.where(last, number, entry), _LAST_ANSWER).astype(jnp.int32)[:, None]
