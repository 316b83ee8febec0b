"""Supervised warm-up from a file of chats."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.demonstrations import demonstration
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.config.schema import Config
from tribes_jax.envs.dataset.rows import read_chats
from tribes_jax.envs.dataset.split import epoch_index
from tribes_jax.envs.text_protocol import RAW, Task, TextWorld
from tribes_jax.errors import InputError

_FLAG = "--schedule.sft-data"


class WarmUp:
    def __init__(
        self, config: Config, world: TextWorld, agent: WriteAgent, warn: Callable[[str], None]
    ) -> None:
        schedule, self._agent, self._seed = config.schedule, agent, config.seed
        self._raw = world.prompt_role == RAW  # so that strings are read as in RL
        if config.loss.teacher:
            raise InputError(f"--loss.teacher and {_FLAG} both say what to imitate. Give only one.")
        self._rows = rows = read_chats(schedule.data_of("sft_data"), _FLAG, schedule.sft_data)
        held_out = np.isin(rows.keys, np.array(world.held_out_prompt_keys(), np.uint64))
        self._used = np.flatnonzero(~held_out)
        if not len(self._used):
            raise InputError(f"Every chat of {_FLAG} has a test prompt, so none can be trained on.")
        if held_out.any():
            first = rows.where(int(np.flatnonzero(held_out)[0]))
            warn(f"Chats with a test prompt are not trained on: {held_out.sum():,}, the first at {first}.")

        self.config = config
        if not schedule.imitate_updates and config.loss.objective != "imitation":
            epoch = math.ceil(len(self._used) / config.rollout.worlds)
            if schedule.observe_updates + epoch >= config.updates:
                raise InputError(
                    f"One epoch of {_FLAG} takes {epoch:,} updates, which leaves none of --updates "
                    f"{config.updates:,} for RL. Raise that, or give --schedule.imitate-updates."
                )
            self.config = replace(config, schedule=replace(schedule, imitate_updates=epoch))
        updates = (
            config.updates if config.loss.objective == "imitation" else self.config.schedule.imitate_updates
        )
        for number in range(min(len(self._used), updates * config.rollout.worlds)):
            self._chat(number)  # to refuse a bad one now; it takes far less than training on it

    def chats(self, numbers: range) -> list[Transcript]:
        return list(map(self._chat, numbers))

    def _chat(self, number: int) -> Transcript:
        index = int(self._used[epoch_index(self._seed, number, len(self._used))])
        row, where, limit = (
            self._rows[index],
            self._rows.where(index),
            self._agent.settings.max_episode_tokens,
        )
        if row["tools"] and list(row["tools"]) != list(self._agent.chat.tools):
            raise InputError(f"The chat of {where} lists other tools than the world has. See --env.tools.")
        try:
            chat = demonstration(
                self._agent.chat,
                Task(where, {}),
                row["messages"],
                row["first_trained"],
                row["raw"] and self._raw,
            )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if len(chat.ids) > limit:
            raise InputError(
                f"The chat of {where} has {len(chat.ids):,} tokens, and --agent.max-episode-tokens is "
                f"{limit:,}. Raise it, or remove the row."
            )
        return chat
