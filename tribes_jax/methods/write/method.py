"""The `Method` of the `write` agent, and the policy that `tribes_jax.load_policy` gives."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tribes_jax.agents.write.agent import WriteAgent, build_agent
from tribes_jax.agents.write.sampler import check_slots
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.analysis.timing import median_and_range, timed
from tribes_jax.config.schema import Config
from tribes_jax.config.values import whole_number
from tribes_jax.envs.text_protocol import LEARNER, Message, Outcome, Task, TurnRequest
from tribes_jax.errors import InputError
from tribes_jax.methods import tokenizer_checks
from tribes_jax.methods.interface import LanguageModelMethod, Policy, built_world
from tribes_jax.methods.write import evaluate as evaluation
from tribes_jax.methods.write import training
from tribes_jax.methods.write.build import seat_policy
from tribes_jax.methods.write.evaluate import play_episode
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
        self.world = config.env.offline().text_world()
        alone = copy.copy(self.world)
        alone.opponent_adapters, alone.players = (), ()  # a reply needs no opponent's adapter
        self._policy = seat_policy(config, alone, source, overrides, announce=False)

    def reply(
        self, chat: str | Sequence[Mapping[str, str]], *, menu: Sequence[str] = (), seed: int = 0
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
        sampler, task = self._policy.worker.sampler, Task("reply", {"messages": messages, "menu": list(menu)})
        one_turn: Any = _OneTurn()
        (episode,) = sampler.play(one_turn, [task], [(seed,)], self._policy.bank)
        if not episode.turns:
            raise InputError('The chat is too long. Load the policy with agent={"max_episode_tokens": more}.')
        if menu and sampler.agent.settings.menu and episode.turns[0].cut:
            raise InputError('An entry is too long. Load the policy with agent={"max_reply_tokens": more}.')
        return episode.messages[episode.turns[0].message].content

    def play(self, number: int = 0, *, seed: int = 0) -> Transcript:
        if self.world.opponent_adapters:
            raise InputError("In this world the opponents write too. Use `tribes replay`.")
        number = whole_number(str(number), "number", 0, 999_999)
        seed = whole_number(str(seed), "seed", 0, 2**32 - 1)
        return play_episode(self._policy, number, seed)


class _Turn:
    def __init__(self, task: Task) -> None:
        messages = tuple(Message(*message) for message in task.data["messages"])
        self.task, self.requests = task, [TurnRequest(LEARNER, messages, tuple(task.data["menu"]))]

    def overflow(self, speaker: int) -> None:
        self.requests = []

    def outcome(self) -> Outcome:
        return Outcome({}, {}, "max_turns")


class _OneTurn:
    """A world in which a task's messages get one reply, so that `reply` can use the sampler."""

    opponent_adapters, concurrent = (), False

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
    record_episode = staticmethod(evaluation.record_episode)
    load_policy = staticmethod(WritePolicy)

    def world(self, config: Config) -> Any:
        return built_world(config.env.offline(), as_text=True)

    def trial(self, config: Config) -> Config:
        """An untrained model's rewards may all be equal, and the filters would then drop every episode."""
        config = super().trial(config)
        objective = config.loss.objective if is_policy_gradient(config.loss.objective_for("write")) else None
        everything = FilterSettings(zero_advantage=False, refill=False)
        return replace(config, loss=replace(config.loss, objective=objective), filter=everything)

    def time_world(self, config: Config, repeats: int) -> dict[str, Any]:
        """Whole episodes of the weakest scripted player, with all their text."""
        world = self.world(config)
        if world.opponent_adapters or not world.players:
            return {}
        tasks = [world.training_task(config.seed, number) for number in range(config.rollout.worlds)]
        weakest = world.players[-1]
        seconds = [timed(scripted_outcomes, world, tasks, weakest, 0)[1] for _ in range(1 + repeats)]
        return {"world_episodes_per_s": median_and_range([len(tasks) / taken for taken in seconds[1:]])}

    def workload(self, config: Config, base: Base, shape: Shape, platform: str) -> WriteWorkload:
        opponent_adapters = tuple(self.world(config).opponent_adapters)
        check_slots(config.rollout.max_in_flight, len(opponent_adapters))
        return WriteWorkload(config, shape, platform, self._agent(config, base), opponent_adapters)

    def export_records(self, config: Config, base: Base) -> tuple[dict[str, Any], Callable[..., Any]]:
        world, agent = self.world(config), self._agent(config, base)
        return describe_chat(world, agent, base), partial(describe_chat_probes, world.teams[0], agent)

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
