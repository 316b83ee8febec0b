"""Continuous batching: any number of multi-turn episodes, through a fixed number of KV cache slots."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import count, starmap, takewhile
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.live_episode import LiveEpisode
from tribes_jax.agents.write.passes import Passes
from tribes_jax.agents.write.programs import Programs, SamplerParams
from tribes_jax.agents.write.speaker import Speaker
from tribes_jax.agents.write.stepping import Stepper
from tribes_jax.agents.write.text_speaker import TextSpeaker
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import Lineup, Player, Task, TextWorld
from tribes_jax.errors import InputError
from tribes_models.decoder import LanguageModel
from tribes_models.lora import Lora
from tribes_models.progress import progress
from tribes_models.slot_cache import SlotCache

DEFAULT_SLOTS = 32
USAGE = ("tokens_computed", "tokens_shared", "padding_tokens", "model_seconds", "world_seconds")


Adapters = Mapping[Player, Lora | None]  # None is the base alone


class Sampler:
    """With several processes, each calls it with the same arguments and gets the same transcripts.

    `slots` chats are in flight on each data-parallel device. `opponent_adapters` has an adapter or None for
    each of the world's. Repeat the same object where they share one.
    """

    def __init__(
        self,
        agent: WriteAgent,
        model: LanguageModel | None,
        mesh: Mesh,
        slots: int | None = None,
        opponent_adapters: Sequence[Lora | None] = (),
    ) -> None:
        self.agent, self.model, self.mesh = agent, model, mesh
        self.slots, self.shards = slots or DEFAULT_SLOTS, mesh.shape[mesh.axis_names[0]]
        check_slots(self.slots, 1 + len(opponent_adapters))
        distinct = {id(lora): lora for lora in opponent_adapters}
        self._frozen = list(distinct.values())
        self._frozen_ids = [list(distinct).index(id(own)) for own in opponent_adapters]
        self._counts: Counter = Counter()
        self._cache: SlotCache | None = None

    def play_lineups(
        self,
        world: TextWorld,
        tasks: Sequence[Task],
        keys: Sequence[Sequence[int]],
        lineups: Sequence[Lineup],
        adapters: Adapters,
        temperature: float | None = None,
        teacher: str | None = None,
    ) -> list[list[Transcript]]:
        """For each task, a transcript of each of `world.speakers`. An episode is seeded by its key alone.

        All `adapters` decode in one batch, which is compiled for their number and ranks. A scripted `teacher`
        replies for the teams, within their token limits.
        """
        if len(keys) != len(tasks) or len(world.opponent_adapters) != len(self._frozen_ids):
            raise ValueError("Each task needs a key, and each of the world's opponents an adapter or None.")
        if teacher is not None and teacher not in world.players:
            known = ", ".join(world.players)
            raise InputError(f"{world.name} has no player {teacher!r}; choose from {known}.")
        size = max([1, *(chats(world, lineup) for lineup in set(lineups))])
        check_slots(self.slots, size)
        temperature = self.agent.settings.temperature if temperature is None else temperature
        passes = cache(partial(self._passes, adapters, temperature))

        def live(number: int, slot: int) -> LiveEpisode:
            lineup = lineups[number]
            scripts = {n: own.source for n, own in enumerate(lineup) if own.kind == "script"}
            scripts |= {n: teacher for n, own in enumerate(lineup) if teacher and own.learns}
            return LiveEpisode(number, slot, self._speakers(keys[number], slot, lineup, [*adapters]), scripts)

        try:
            played = self._play(world, tasks, size, live, passes)
        except BaseException:
            if world.endpoint:  # other episodes' threads would go on calling it
                world.endpoint.halt()
            raise
        # A GPU frees the KV cache for training. A CPU keeps it, since allocating it is slow.
        if passes.cache_info().currsize and passes().weights.model.kernels.platform == "cpu":
            self._cache = passes().cache
        return played

    def _play(
        self,
        world: TextWorld,
        tasks: Sequence[Task],
        size: int,
        live: Callable[[int, int], LiveEpisode],
        passes: Callable[[], Passes],
    ) -> list[list[Transcript]]:
        """An episode takes `size` slots."""
        seats = min(self.slots // size, math.ceil(len(tasks) / self.shards))
        free = [[shard * self.slots + n * size for n in range(seats)] for shard in range(self.shards)]
        waiting, played = deque(range(len(tasks))), {}
        games: list[LiveEpisode] = []
        stepper = Stepper(lockstep=jax.process_count() > 1)
        begin = partial(self._timed, "world_seconds", stepper.begin)
        with progress("Sampling", len(tasks), "episodes") as task:
            while waiting or games:
                if seated := _seat(tasks, waiting, free, seats):
                    new = list(starmap(live, seated.items()))
                    begin(new, world.concurrent, world.start, [tasks[number] for number in seated])
                    games += new
                for stepped, result in stepper.finished().items():
                    stepped.resume(result)
                active = [game for game in games if game not in stepper.running]
                for game in active:
                    self._timed("world_seconds", game.take_requests)
                if remote := [own for game in active for own in game.waiting if own not in stepper.running]:
                    assert world.endpoint
                    begin(remote, True, world.endpoint.ask, [own.api_request() for own in remote])
                if over := [game for game in active if game.over]:
                    for game in over:
                        played[game.number] = game.transcripts(tasks[game.number], len(world.speakers))
                        free[game.slot // self.slots].append(game.slot)
                        games.remove(game)
                    task.done = len(played)
                    continue
                if writing := [own for game in active for own in game.sampling]:
                    self._timed("model_seconds", self._timed("model_seconds", passes).write, writing)
                if ready := {game: replies for game in active if (replies := game.replies())}:
                    episodes = [game.episode for game in ready]
                    begin([*ready], world.concurrent, world.advance, episodes, [*ready.values()])
                elif not writing:
                    self._timed("world_seconds", stepper.wait_for_one)
        return [played[number] for number in range(len(tasks))]

    def usage(self) -> dict[str, float]:
        """Since the last call. Shared tokens were copied from a slot with the same chat."""
        counts, self._counts = self._counts, Counter()
        return {name: counts[name] for name in USAGE}

    @cached_property
    def _programs(self) -> Programs:
        if self.model is None:
            raise ValueError("Only scripted players can play without a model.")
        return Programs(self.agent, self.model, self.mesh, self.slots)

    @cached_property
    def _frozen_prefixes(self) -> list[Any]:
        return [self._programs.prefix(self.model, lora) for lora in self._frozen]

    def _passes(self, adapters: Adapters, temperature: float) -> Passes:
        programs = self._programs
        assert self.model is not None
        loras = jax.device_put(list(adapters.values()), programs.whole)
        prefixes = [programs.prefix(self.model, lora) for lora in loras] + self._frozen_prefixes
        loras += self._frozen
        lora, prefix = programs.join(loras, prefixes) if loras[1:] else (loras[0], prefixes[0])
        slots, self._cache = self._cache or programs.empty(), None
        return Passes(programs, SamplerParams(self.model, lora, prefix), slots, temperature, self._counts)

    def _speakers(
        self, key: Sequence[int], first_slot: int, lineup: Lineup, adapters: list[Player]
    ) -> list[Speaker | TextSpeaker]:
        key, slots = tuple(map(int, key)), count(first_slot)
        speakers: list[Speaker | TextSpeaker] = [
            Speaker(self.agent, key, number, adapters.index(player), next(slots))
            if player.uses_base
            else TextSpeaker(number, self.agent.chat.messages, player.source)
            for number, player in enumerate(lineup)
        ]
        fixed = enumerate(self._frozen_ids, len(lineup))
        return speakers + [Speaker(self.agent, key, n, len(adapters) + own, next(slots)) for n, own in fixed]

    def _timed(self, name: str, function: Callable, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        self._counts[name] += time.perf_counter() - began  # type: ignore[assignment]
        return result


def chats(world: TextWorld, lineup: Lineup) -> int:
    """How many KV cache slots an episode takes."""
    return sum(player.uses_base for player in lineup) + len(world.opponent_adapters)


def check_slots(slots: int | None, needed: int) -> None:
    if (slots or DEFAULT_SLOTS) < needed:
        raise InputError(
            f"An episode has {needed} chats, but --rollout.max-in-flight is {slots or DEFAULT_SLOTS}. "
            f"Raise it to at least {needed}."
        )


def _seat(tasks: Sequence[Task], waiting: deque[int], free: list[list[int]], seats: int) -> dict[int, int]:
    """Episode -> its first slot. A group's episodes start together on a device, to share their prefill.

    They wait for at most a quarter of that device's slots to be free.
    """
    seated = {}
    while waiting:
        emptiest = max(free, key=len)
        group = len(list(takewhile(lambda number: tasks[number] == tasks[waiting[0]], waiting)))
        if len(emptiest) < min(group, max(1, seats // 4)):
            break
        for _ in range(min(group, len(emptiest))):
            seated[waiting.popleft()] = emptiest.pop(0)
    return seated
