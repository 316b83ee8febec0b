"""The `write` agent's compiled programs for learning: log-probabilities, gradients and the optimizer step."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tribes_jax.agents.banks import Bank, bank_shapes
from tribes_jax.agents.write.agent import Rows, WriteAgent, packing_chunk
from tribes_jax.rl.choose.microbatches import default_tokens
from tribes_jax.rl.mesh import BY_WORLD, DATA_AXIS, WHOLE, placed, replicated
from tribes_jax.rl.objectives import OBJECTIVES
from tribes_jax.rl.optimizer import Optimizer
from tribes_jax.rl.policy_loss import Counts, PolicyLoss
from tribes_jax.rl.settings import LossSettings, OptimSettings
from tribes_jax.rl.write.batches import (
    Example,
    Microbatch,
    MicrobatchSize,
    microbatches,
    packed,
    padded_lengths,
)
from tribes_jax.rl.write.loss import SUMS, Scalars, Targets, token_sums
from tribes_jax.rl.write.schedule import Phase
from tribes_models.decoder import Cache, LanguageModel
from tribes_models.kernels.choice import compiler_options
from tribes_models.layout import take_tokens
from tribes_models.loops import shard_over_data
from tribes_models.progress import progress
from tribes_models.vocabulary import Scores

# The gradients of the bank and of the shared prefix's KV cache, and the loss's sums. Leaves lead with
# [data devices], so that nothing passes between devices until a step's last microbatch is done.
Totals = tuple[tuple[Bank, Cache | None], dict[str, jax.Array]]

# A row has room for this many of a minibatch's longest episode. Longer rows would share more of a group's
# prompt, but a GPU's attention and DeltaNet would lose more than that gains.
EPISODES_PER_ROW = 4


def _default_tokens(model: LanguageModel, whole_group: int) -> int:
    """A CPU has the memory for a longer row, if that lets it compute a group's prompt only once."""
    tokens = default_tokens(model)
    return whole_group if model.kernels.platform == "cpu" and tokens < whole_group <= 3 * tokens else tokens


class WriteLearner:
    """Banks have no [teams] axis here. A row length is compiled when it is first needed."""

    def __init__(
        self,
        agent: WriteAgent,
        model: LanguageModel,
        mesh: Mesh,
        loss: LossSettings,
        optim: OptimSettings,
        episodes: int,
        group_size: int = 1,
    ) -> None:
        """An update has at most `episodes`."""
        self.agent, self.model, self.mesh, self.loss, self.optim = agent, model, mesh, loss, optim
        self.optimizer = Optimizer(optim)
        names = dict.fromkeys([*OBJECTIVES, loss.objective_for("write")])
        self.losses = {name: PolicyLoss(loss, "write", name) for name in names}
        self.tokens = 0  # real tokens that have gone through the model, without the shared prefix
        self._room = room = agent.settings.max_episode_tokens - len(agent.chat.shared_prefix.ids)
        self._per_device = -(-episodes // ((optim.minibatches or 1) * mesh.shape[DATA_AXIS]))
        whole_group = room + (group_size - 1) * agent.settings.max_reply_tokens  # if it has one turn
        asked = (optim.microbatch or 0) * room or max(room, _default_tokens(model, whole_group))
        self._budget = min(asked, self._per_device * room)  # tokens in a device's microbatch
        longest = min(self._budget, max(EPISODES_PER_ROW * room, whole_group))
        self.lengths = padded_lengths(longest, agent.settings.row_lengths)
        self.largest = self._size(self.lengths[-1], agent.menu_width([]))
        self.microbatch_tokens = self.largest.rows * self.largest.length // mesh.shape[DATA_AXIS]
        self._budget = min(self._budget, self.microbatch_tokens)  # so that shorter rows take no more memory
        self.microbatch = max(1, self._budget // room)  # in the longest episodes

        whole, self._by_row = replicated(mesh), NamedSharding(mesh, BY_WORLD)
        by_row = (WHOLE, WHOLE, WHOLE, BY_WORLD, BY_WORLD)  # model, bank, prefix; rows, targets
        add = shard_over_data(self._add_shard, mesh, (*by_row, BY_WORLD, WHOLE), BY_WORLD)
        jit = partial(jax.jit, compiler_options=compiler_options(mesh, model))
        self._add = jit(add, out_shardings=self._by_row, donate_argnums=5)
        self._score = jit(shard_over_data(self._score_shard, mesh, by_row, BY_WORLD), out_shardings=whole)
        self._prefix = jit(shard_over_data(agent.prefix, mesh, WHOLE, WHOLE), out_shardings=whole)
        self._no_totals = jax.jit(self._zero_totals, out_shardings=self._by_row)
        self._finish = jit(self._sum_and_pull_back, out_shardings=whole)
        self.step = jax.jit(self.optimizer.step, out_shardings=whole)
        self.fresh_optimizer = jax.jit(self.optimizer.init, out_shardings=whole)
        # A bank of zeros is the bare base, and needs no programs of its own.
        self.zeros_like = jax.jit(lambda bank: jax.tree.map(jnp.zeros_like, bank), out_shardings=whole)

    def gradient(
        self, bank: Bank, examples: Sequence[Example], phase: Phase, detach: bool = False
    ) -> tuple[Bank, dict[str, jax.Array]]:
        """The gradient of the phase's loss on these examples, and each of `loss.SUMS`."""
        scalars = self._scalars(examples, phase, detach)
        prefix = self._prefix(self.model, bank)
        totals = self._no_totals(bank, prefix)
        for batch in self._microbatches(examples, "Learning"):
            totals = self._add(self.model, bank, prefix, *self._shard(batch), totals, scalars)
        return self._finish(self.model, bank, totals)

    def log_probabilities(self, bank: Bank, examples: Sequence[Example]) -> list[np.ndarray]:
        """For each example, of its written and observed tokens, and 0 at the others."""
        prefix = self._prefix(self.model, bank)
        scored = [
            (batch.members, self._score(self.model, bank, prefix, *self._shard(batch)))
            for batch in self._microbatches(examples, "Scoring")
        ]
        found = [np.zeros(len(example.written), np.float32) for example in examples]
        for members, on_device in scored:
            sequences = np.asarray(on_device)
            for sequence, numbers in members.items():
                for number in numbers:
                    start, length = examples[number].transcript.prefix_length, examples[number].length
                    found[number][start : start + length] = sequences[sequence, :length]
        return found

    def traced_gradient(self) -> Any:
        """For one microbatch of the longest rows, from shapes alone. The model may be abstract."""
        agent, mesh = self.agent, self.mesh
        bank = bank_shapes(self.model.shape, agent.lora, head=False)
        prefix = jax.eval_shape(agent.prefix, self.model, bank)
        batch = packed(agent, [], [], [], self.largest)[:2]
        by_row = placed((*batch, jax.eval_shape(self._zero_totals, bank, prefix)), mesh, BY_WORLD)
        scalars = placed(self._scalars([], Phase("dppo", 0.0)), mesh)
        return self._add.trace(self.model, *placed((bank, prefix), mesh), *by_row, scalars)

    def _scalars(self, examples: Sequence[Example], phase: Phase, detach: bool = False) -> Scalars:
        written = [int(example.written.sum()) for example in examples]
        observed = sum(int(example.observed.sum()) for example in examples)
        counts = np.count_nonzero(written), sum(written), self.agent.settings.max_episode_tokens
        index, echo = list(self.losses).index(phase.objective), phase.echo / max(observed, 1)
        return Scalars(
            np.int32(index), Counts(*np.array(counts, np.float32)), np.float32(echo), np.bool_(detach)
        )

    def _size(self, length: int, choices: int) -> MicrobatchSize:
        rows = max(1, min(self._budget // length, -(-self._per_device // EPISODES_PER_ROW)))
        chunk = packing_chunk(self.model, length)
        return MicrobatchSize(
            rows * self.mesh.shape[DATA_AXIS], length, chunk, min(length, self._room), choices
        )

    def _microbatches(self, examples: Sequence[Example], title: str) -> Iterator[Microbatch]:
        choices = self.agent.menu_width([example.transcript for example in examples])

        def size_for(longest: int) -> MicrobatchSize:
            wanted = min(EPISODES_PER_ROW, self._per_device) * longest
            return self._size(next((n for n in self.lengths if n >= wanted), self.lengths[-1]), choices)

        with progress(title, len(examples), "episodes") as task:
            for batch in microbatches(self.agent, examples, size_for):
                self.tokens += batch.tokens
                yield batch
                task.done += sum(map(len, batch.members.values()))

    def _shard(self, batch: Microbatch) -> tuple[Rows, Targets]:
        return jax.tree.map(
            lambda part: jax.make_array_from_callback(part.shape, self._by_row, part.__getitem__),
            (batch.rows, batch.targets),
        )

    def _score_shard(
        self, model: LanguageModel, bank: Bank, prefix: Cache | None, rows: Rows, targets: Any
    ) -> jax.Array:
        return self._scores(model, bank, prefix, rows, targets).logprobs

    def _scores(
        self, model: LanguageModel, bank: Bank, prefix: Cache | None, rows: Rows, targets: Any, *options: bool
    ) -> Scores:
        """[sequences, length], and 0 where a token is neither written nor observed."""
        scored, count = targets.written | targets.observed, len(rows.tokens)
        places = targets.places.reshape(count, -1)
        wanted = jnp.zeros(rows.tokens.shape, bool)
        wanted = wanted.at[jnp.arange(count)[:, None], places].max(scored.reshape(count, -1))
        scores = self.agent.score(model, bank, prefix, rows, wanted, *options)
        return jax.tree.map(
            lambda x: jnp.where(scored, take_tokens(x, places).reshape(scored.shape), 0), scores
        )

    def _add_shard(
        self,
        model: LanguageModel,
        bank: Bank,
        prefix: Cache | None,
        rows: Rows,
        targets: Any,
        totals: Totals,
        scalars: Scalars,
    ) -> Totals:
        losses = list(self.losses.values())
        entropy_gradient = any(own.needs_entropy for own in losses)

        def loss(bank: Bank, prefix: Cache | None) -> tuple[jax.Array, dict[str, jax.Array]]:
            scores = self._scores(model, bank, prefix, rows, targets, self.optim.remat, entropy_gradient)
            sums = token_sums(losses, scores, targets, scalars)
            return sums["loss"], sums

        return jax.tree.map(jnp.add, totals, jax.grad(loss, (0, 1), has_aux=True)(bank, prefix))

    def _zero_totals(self, bank: Bank, prefix: Cache | None) -> Totals:
        like = ((bank, prefix), dict.fromkeys(SUMS, 0.0))
        return jax.tree.map(lambda leaf: jnp.zeros((self.mesh.shape[DATA_AXIS], *jnp.shape(leaf))), like)

    def _sum_and_pull_back(
        self, model: LanguageModel, bank: Bank, totals: Totals
    ) -> tuple[Bank, dict[str, jax.Array]]:
        """The shared prefix is recomputed here, so its activations need no memory while the rows run."""

        def through_prefix(model: LanguageModel, bank: Bank, cotangent: Cache | None) -> Bank:
            prefix, pull_back = jax.vjp(lambda bank: self.agent.prefix(model, bank, self.optim.remat), bank)
            return pull_back(jax.tree.map(lambda x, like: x.astype(like.dtype), cotangent, prefix))[0]

        (direct, cotangent), sums = jax.tree.map(lambda leaf: leaf.sum(axis=0), totals)
        indirect = shard_over_data(through_prefix, self.mesh, WHOLE, WHOLE)(model, bank, cotangent)
        return jax.tree.map(jnp.add, direct, indirect), sums
