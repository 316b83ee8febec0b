"""The `Method` of the `write` agent, and the policy that `tribes_jax.load_policy` gives."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tribes_jax.agents.write.agent import WriteAgent, build_agent
from tribes_jax.agents.write.sampler import chats, check_slots
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.analysis.timing import median_and_range, timed
from tribes_jax.config.schema import Config
from tribes_jax.config.values import whole_number
from tribes_jax.envs.text_protocol import LEARNER, POLICY, Message, Outcome, Player, Task, TurnRequest
from tribes_jax.errors import InputError
from tribes_jax.methods import tokenizer_checks
from tribes_jax.methods.interface import LanguageModelMethod, Policy, built_world
from tribes_jax.methods.write import evaluate as evaluation
from tribes_jax.methods.write import training
from tribes_jax.methods.write.arena import WriteArena
from tribes_jax.methods.write.build import resolved, seat_players
from tribes_jax.methods.write.evaluate import name_seats
from tribes_jax.methods.write.replay import play_episode, record_episode, whole_match
from tribes_jax.methods.write.seating import (
    BASE,
    Match,
    calls_endpoint,
    connect,
    held_out_matches,
    offline_seats,
    seated,
)
from tribes_jax.methods.write.workload import WriteWorkload
from tribes_jax.rl.objectives import is_policy_gradient
from tribes_jax.rl.settings import FilterSettings
from tribes_jax.rl.write.episodes import scripted_outcomes
from tribes_jax.runs.probes import describe_chat, describe_chat_probes, probe_chat
from tribes_models.base import Base
from tribes_models.shape import Shape


class WritePolicy(Policy):
    kind, _acts_by = "write", "reply"

    def __init__(self, source: str, config: Config, overrides: Mapping[str, Any]) -> None:
        config = offline_seats(replace(config, env=config.env.offline()))
        self.world = world = seated(config)
        alone = copy.copy(world)
        alone.opponent_adapters, alone.players = (), ()  # a reply needs no opponent's adapter
        (player,) = name_seats(config, alone, source)
        self._match, alone.players = whole_match(world, (player,)), world.players
        trained = tuple(player if own.learns else Player(BASE) for own in world.lineup)
        self._table = seat_players(config, alone, [Match(trained, ())], overrides, announce=False)

    def reply(
        self,
        chat: str | Sequence[Mapping[str, str]],
        *,
        menu: Sequence[str] = (),
        seed: int = 0,
        seat: str | None = None,
    ) -> str:
        plain = self.world.prompt_role
        given = [{"role": plain, "content": chat}] if isinstance(chat, str) else list(chat)
        messages = [[own.get("role"), own.get("content")] for own in given if isinstance(own, Mapping)]
        texts = len(messages) == len(given) and all(isinstance(part, str) for own in messages for part in own)
        if not (messages and texts and messages[-1][0] in ("user", plain)):
            raise InputError(
                'A chat is a list of {"role": ..., "content": text}, and the last role is "user".'
            )
        if isinstance(menu, str) or not all(isinstance(entry, str) for entry in menu):
            raise InputError("A menu is a list of texts.")
        seed = whole_number(str(seed), "seed", 0, 2**32 - 1)
        table, task = self._table, Task("reply", {"messages": messages, "menu": list(menu)})
        sampler, player = table.worker.sampler, table.matches[0].lineup[self._speaker(seat, needs_one=True)]
        one_turn: Any = _OneTurn()
        ((episode,),) = sampler.play_lineups(
            one_turn, [task], [(seed,)], [(player,)], table.adapters(table.matches)
        )
        if not episode.turns:
            raise InputError('The chat is too long. Load the policy with agent={"max_episode_tokens": more}.')
        if menu and sampler.agent.settings.menu and episode.turns[0].cut:
            raise InputError('An entry is too long. Load the policy with agent={"max_reply_tokens": more}.')
        return episode.messages[episode.turns[0].message].content

    def play(self, number: int = 0, *, seed: int = 0, seat: str | None = None) -> Transcript:
        if self.world.opponent_adapters:
            raise InputError("In this world the opponents write too. Use `tribes replay`.")
        number = whole_number(str(number), "number", 0, 999_999)
        seed = whole_number(str(seed), "seed", 0, 2**32 - 1)
        speaker = self._speaker(seat, needs_one=False)
        table = self._table._replace(matches=resolved(self._table.loader, [self._match]))
        return play_episode(table, number, seed)[speaker]

    def _speaker(self, seat: str | None, *, needs_one: bool) -> int:
        """By default the first trained one, unless a reply could come from several adapters."""
        seats, lineup = list(self.world.team_of_seat), self._table.matches[0].lineup
        several = len({lineup[self.world.speakers.index(own)] for own in seats}) > 1
        if seat not in seats and (seat is not None or (several and needs_one)):
            raise InputError(f"The seat is {seat!r}. Give seat= one of: {', '.join(seats)}.")
        return self.world.speakers.index(seat or seats[0])


class _Turn:
    def __init__(self, task: Task) -> None:
        messages = tuple(Message(*message) for message in task.data["messages"])
        self.task, self.requests = task, [TurnRequest(LEARNER, messages, tuple(task.data["menu"]))]

    def overflow(self, speaker: int) -> None:
        self.requests = []

    def outcome(self, speaker: int) -> Outcome:
        return Outcome({}, {}, "max_turns")


class _OneTurn:
    """A world in which a task's messages get one reply, so that `reply` can use the sampler."""

    speakers, opponent_adapters, concurrent, endpoint = (POLICY,), (), False, None

    def start(self, tasks: Sequence[Task]) -> list[_Turn]:
        return list(map(_Turn, tasks))

    def advance(self, episodes: Sequence[_Turn], replies: Any) -> None:
        for episode in episodes:
            episode.requests = []


class WriteMethod(LanguageModelMethod):
    prepare = staticmethod(training.prepare)
    evaluate = staticmethod(evaluation.evaluate)
    evaluate_snapshots = staticmethod(evaluation.evaluate_snapshots)
    scripted_scores = staticmethod(evaluation.scripted_scores)
    record_episode = staticmethod(record_episode)
    arena = staticmethod(WriteArena)
    load_policy = staticmethod(WritePolicy)

    def world(self, config: Config) -> Any:
        return seated(offline_seats(config), built_world(config.env.offline(), as_text=True))

    def call_endpoint(self, config: Config) -> bool:
        if calls_endpoint(config):
            world = seated(config)
            connect(config, world, [world.lineup, *(own.lineup for own in held_out_matches(config, world))])
        return calls_endpoint(config)

    def trial(self, config: Config) -> Config:
        """An untrained model's rewards may all be equal, and the filters would then drop every episode."""
        config = offline_seats(super().trial(config))
        objective = config.loss.objective if is_policy_gradient(config.loss.objective_for("write")) else None
        everything = FilterSettings(zero_advantage=False, refill=False)
        return replace(config, loss=replace(config.loss, objective=objective), filter=everything)

    def time_world(self, config: Config, repeats: int) -> dict[str, Any]:
        """Whole episodes of the weakest scripted player, with all their text."""
        world = self.world(config)
        if world.opponent_adapters or not world.players:
            return {}
        tasks = [world.training_task(config.seed, number) for number in range(config.rollout.worlds)]
        weakest = world.players[-1:] * len(world.speakers)
        seconds = [timed(scripted_outcomes, world, tasks, weakest, 0)[1] for _ in range(1 + repeats)]
        return {"world_episodes_per_s": median_and_range([len(tasks) / taken for taken in seconds[1:]])}

    def workload(self, config: Config, base: Base, shape: Shape, platform: str) -> WriteWorkload:
        world = self.world(config)
        check_slots(config.rollout.max_in_flight, chats(world, world.lineup))
        return WriteWorkload(config, shape, platform, self._agent(config, base), world)

    def export_records(self, config: Config, base: Base) -> tuple[dict[str, Any], Callable[..., Any]]:
        world, agent = self.world(config), self._agent(config, base)
        seats = {"seats": world.team_of_seat} if world.speakers[1:] else {}
        return describe_chat(world, agent, base) | seats, partial(describe_chat_probes, world.teams, agent)

    def checks(self) -> dict[str, Callable[[Config, Base], str]]:
        return {
            "chat template": lambda config, base: tokenizer_checks.check_chat_template(base),
            "chat tokens": lambda config, base: tokenizer_checks.check_chat_tokens(
                base, self.world(config), self._agent(config, base)
            ),
        }

    def sample_tokens(self, config: Config, base: Base) -> list[int]:
        return list(probe_chat(self._agent(config, base)))

    def _agent(self, config: Config, base: Base) -> WriteAgent:
        world = self.world(config)
        return build_agent(base, world.shared_prefix, config.agent, config.lora, world.tools)


METHOD = WriteMethod()
