"""Written episodes with chosen rewards, which cost no decoding."""

import numpy as np

from tribes_jax.envs.text_protocol import Message, Outcome, Task
from tribes_jax.runs.traces import Trace


def trace(reward, replies=("turn left",), *, stop="game_done", invalid=0, task="a", error=None, **fields):
    """Each message is three tokens. The replies are sampled, and the messages between them observed."""
    messages = [Message("system", "Play.")]
    for number, reply in enumerate(replies):
        messages += [Message("user", f"Observation {number}"), Message("assistant", reply)]
    sampled = np.repeat([message.role == "assistant" for message in messages], 3)
    observed = ~sampled & (np.arange(len(sampled)) > 6)
    metrics = {"success": float(reward == 1), "progress": reward, "invalid_actions": invalid}
    outcome = Outcome({"progress": reward}, {} if error else metrics, "error" if error else stop, error)
    tokens = np.arange(len(sampled), dtype=np.int32)
    log_probabilities = np.float32(-0.1) * tokens.astype(np.float32)
    return Trace(
        Task(task, {"seed": 1}), 0, messages, tokens, sampled, observed, log_probabilities, outcome, **fields
    )
