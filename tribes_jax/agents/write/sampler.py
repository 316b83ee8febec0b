"""Continuous batching: any number of multi-turn episodes, through a fixed number of KV cache slots."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax.agents.banks import Bank
from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.passes import Passes
from tribes_jax.agents.write.programs import Programs, SamplerParams
from tribes_jax.agents.write.speaker import Speaker
from tribes_jax.agents.write.stepping import Stepper
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.envs.text_protocol import LEARNER, Episode, Reply, Task, TextWorld, TurnRequest
from tribes_jax.errors import InputError
from tribes_models.decoder import LanguageModel
from tribes_models.lora import Lora
from tribes_models.progress import progress
from tribes_models.slot_cache import SlotCache

DEFAULT_SLOTS = 32
USAGE = ("tokens_computed", "tokens_shared", "padding_tokens", "model_seconds", "world_seconds")


@dataclass(eq=False)
class LiveEpisode:
    number: int
    speakers: list[Speaker]
    episode: Episode = field(init=False)  # once the world has started it
    requested: set[int] = field(default_factory=set)  # the speakers whose current turn has begun

    def resume(self, started: Episode | None) -> None:
        """The world has `started` the episode, or answered its replies."""
        if started is not None:
            self.episode = started
        self.requested.clear()

    def take_requests(self, player: str | None) -> None:
        """Start each reply that is due, and tell the world of each chat that is full."""
        refused: list[TurnRequest] = []
        while request := next((own for own in self.episode.requests if self._is_due(own.speaker)), None):
            speaker = self.speakers[request.speaker]
            if request.speaker not in self.requested:
                scripted = player is not None and request.speaker == LEARNER
                speaker.begin_reply(request, self.episode.scripted_reply(str(player)) if scripted else None)
                self.requested.add(request.speaker)
            if speaker.overflowed:
                if request in refused:
                    raise RuntimeError(f"The world repeated a turn that does not fit chat {request.speaker}.")
                refused.append(request)
                self.requested.remove(request.speaker)
                self.episode.overflow(request.speaker)

    def replies(self) -> list[Reply]:
        """One for each request, or none while any is unfinished."""
        speakers = [self.speakers[request.speaker] for request in self.episode.requests]
        unfinished = any(own.writing or self._is_due(own.number) for own in speakers)
        return [] if unfinished else [own.take_reply() for own in speakers]

    def _is_due(self, speaker: int) -> bool:
        return speaker not in self.requested or self.speakers[speaker].overflowed


class Sampler:
    """With several processes, each calls it with the same arguments and gets the same transcripts.

    `slots` chats are in flight on each data-parallel device. `opponent_adapters` has an adapter for each
    opponent, or None for the base alone. Repeat the same object where they share one.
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
        check_slots(self.slots, len(opponent_adapters))
        distinct = {id(lora): lora for lora in opponent_adapters}
        self._frozen = list(distinct.values())
        self._adapter_ids = [0, *(1 + list(distinct).index(id(own)) for own in opponent_adapters)]
        self._counts: Counter = Counter()
        self._cache: SlotCache | None = None

    def play(
        self,
        world: TextWorld,
        tasks: Sequence[Task],
        keys: Sequence[Sequence[int]],
        bank: Bank | None = None,
        *,
        temperature: float | None = None,
        player: str | None = None,
    ) -> list[Transcript]:
        """One episode for each task, seeded by its key alone. A scripted `player` replaces the policy."""
        if len(keys) != len(tasks) or len(world.opponent_adapters) != len(self._adapter_ids) - 1:
            raise ValueError("Each task needs a key, and each of the world's opponents an adapter or None.")
        if player is not None and player not in world.players:
            known = ", ".join(world.players)
            raise InputError(f"{world.name} has no player {player!r}; choose from {known}.")
        temperature = self.agent.settings.temperature if temperature is None else temperature
        size, passes = len(self._adapter_ids), None
        seats = min(self.slots // size, math.ceil(len(tasks) / self.shards))
        free = [[shard * self.slots + n * size for n in range(seats)] for shard in range(self.shards)]
        waiting, played = deque(range(len(tasks))), {}
        games: list[LiveEpisode] = []
        stepper = Stepper(concurrent=world.concurrent, lockstep=jax.process_count() > 1)
        begin = partial(self._timed, "world_seconds", stepper.begin)
        with progress("Sampling", len(tasks), "episodes") as task:
            while waiting or games:
                if seated := _seat(tasks, waiting, free, seats):
                    new = [LiveEpisode(n, self._speakers(keys[n], slot)) for n, slot in seated.items()]
                    begin(new, world.start, [tasks[number] for number in seated])
                    games += new
                for game, started in stepper.finished().items():
                    game.resume(started)
                active = [game for game in games if game not in stepper.running]
                for game in active:
                    self._timed("world_seconds", game.take_requests, player)
                if over := [game for game in active if not game.episode.requests]:
                    for game in over:
                        learner = game.speakers[LEARNER]
                        if learner.writing:
                            learner.close()
                        played[game.number] = learner.transcript(tasks[game.number], game.episode.outcome())
                        free[learner.slot // self.slots].append(learner.slot)
                        games.remove(game)
                    task.done = len(played)
                    continue
                if writing := [own for game in active for own in game.speakers if own.writing]:
                    passes = passes or self._timed("model_seconds", self._passes, bank, temperature)
                    self._timed("model_seconds", passes.write, writing)
                if ready := {game: replies for game in active if (replies := game.replies())}:
                    begin([*ready], world.advance, [game.episode for game in ready], [*ready.values()])
                elif not active:
                    self._timed("world_seconds", stepper.wait_for_one)
        # A GPU frees the KV cache for training. A CPU keeps it, since allocating it is slow.
        if passes is not None and passes.weights.model.kernels.platform == "cpu":
            self._cache = passes.cache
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

    def _passes(self, bank: Bank | None, temperature: float) -> Passes:
        programs, lora = self._programs, self.agent.adapter(bank)
        assert self.model is not None
        lora = jax.device_put(lora, programs.whole)
        prefix = programs.prefix(self.model, lora)
        if self._frozen:
            lora, prefix = programs.join([lora, *self._frozen], [prefix, *self._frozen_prefixes])
        cache, self._cache = self._cache or programs.empty(), None
        return Passes(programs, SamplerParams(self.model, lora, prefix), cache, temperature, self._counts)

    def _speakers(self, key: Sequence[int], slot: int) -> list[Speaker]:
        key = tuple(map(int, key))
        return [Speaker(self.agent, key, n, index, slot + n) for n, index in enumerate(self._adapter_ids)]

    def _timed(self, name: str, function: Callable, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        self._counts[name] += time.perf_counter() - began  # type: ignore[assignment]
        return result


def check_slots(slots: int | None, opponents: int) -> None:
    if (slots or DEFAULT_SLOTS) <= opponents:
        raise InputError(
            f"An episode has {opponents + 1} chats, but --rollout.max-in-flight is {slots or DEFAULT_SLOTS}. "
            f"Raise it to at least {opponents + 1}."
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
