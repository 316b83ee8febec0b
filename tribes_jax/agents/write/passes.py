"""The sampler's scheduler: which slots are prefilled or decoded together."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tribes_jax.agents.write.agent import padded_choices
from tribes_jax.agents.write.page_sharing import GROUP, shared_pages
from tribes_jax.agents.write.programs import Decode, Drawn, Pick, Programs, SamplerParams
from tribes_jax.agents.write.speaker import Speaker
from tribes_models.decoder import LanguageModel
from tribes_models.shape import Shape
from tribes_models.slot_cache import Feed, SlotCache
from tribes_models.vocabulary import NO_TOKEN


class PassSize(NamedTuple):
    width: int  # tokens in all
    rows: int
    length: int  # tokens of one row


CPU_SIZES = (
    PassSize(256, 12, 32),
    PassSize(192, 16, 16),
    PassSize(128, 4, 48),
    PassSize(48, 2, 48),
    PassSize(16, 8, 4),
)
ACCELERATOR_SIZES = PassSize(4096, 32, 256), PassSize(2048, 2, 2048), PassSize(512, 64, 32)
NARROW_BASE = 128  # below this hidden size a pass costs so little that a second size is not worth compiling
MIXING_COST = 0.2  # what a padding position costs in attention or the DeltaNet, in tokens
DECODE_STEPS = 64  # the most in one call
STEPS_BETWEEN_PREFILLS = 16  # the fewest, so that the messages after short replies share a pass


def pass_sizes(model: LanguageModel, slots: int) -> list[PassSize]:
    sizes = CPU_SIZES if model.kernels.platform == "cpu" else ACCELERATOR_SIZES
    fitted = []
    for width, rows, length in sizes[:1] if model.shape.hidden < NARROW_BASE else sizes:
        fitted.append(PassSize(min(width, min(rows, slots) * length), min(rows, slots), length))
    return fitted


def decode_sizes(shape: Shape, slots: int) -> list[int]:
    """Batch sizes for decoding. The smaller ones serve the last replies."""
    return [slots] if shape.hidden < NARROW_BASE or slots < 16 else [slots // 4, slots // 2, slots]


class Passes:
    """Runs the model for speakers, and updates their `fed`. Slot n is on data device n // `slots`."""

    def __init__(
        self,
        programs: Programs,
        weights: SamplerParams,
        cache: SlotCache,
        temperature: float,
        counts: Counter,
    ) -> None:
        self.programs, self.weights, self.cache, self.counts = programs, weights, cache, counts
        self.shards, self.slots = programs.shards, len(cache.last) // programs.shards
        self.temperature = np.full(self.shards, temperature, np.float32)
        self.prefix_length = 0 if weights.prefix is None else weights.prefix.length

    def write(self, speakers: Sequence[Speaker]) -> None:
        """Generate until all constrained replies are finished, and some of the others."""
        while due := [own for own in speakers if own.allowed or (own.writing and not own.written)]:
            self._catch_up(due)
            held, free = [own for own in due if own.allowed], [own for own in due if not own.allowed]
            for group in filter(None, (held, free)):
                self._pick(group)
        steps = 0
        while steps < STEPS_BETWEEN_PREFILLS and (writing := [own for own in speakers if own.writing]):
            steps += self._decode(writing, STEPS_BETWEEN_PREFILLS - steps if steps else DECODE_STEPS)

    def _catch_up(self, speakers: Sequence[Speaker]) -> None:
        """Prefill their new tokens. Of identical chats only one is computed, and its cache is copied."""
        twins: dict[tuple, list[Speaker]] = {}
        for own in sorted(speakers, key=lambda own: -own.fed):
            twins.setdefault((own.slot // self.slots, own.adapter_id, own.ids.tobytes()), []).append(own)
        behind = [first for first, *_ in twins.values()]
        while behind := [own for own in behind if own.fed < len(own.ids)]:
            self._feed(behind)

        copies, counts = np.zeros((self.shards, self.slots, 4), np.int32), np.zeros(self.shards, np.int32)
        for (shard, *_), (first, *others) in twins.items():
            for own in others:
                slots = first.slot % self.slots, own.slot % self.slots
                tokens = own.fed - self.prefix_length, first.fed - self.prefix_length
                copies[shard, counts[shard]] = *slots, *tokens
                counts[shard] += 1
                self.counts["tokens_shared"] += first.fed - own.fed
                own.fed = first.fed
        if counts.any():  # all devices loop equally often; a spare iteration copies nothing
            self._run(self.programs.copy, (copies, np.full_like(counts, counts.max())))

    def _feed(self, speakers: Sequence[Speaker]) -> None:
        """One pass of chunked prefill, at the compiled size with the most tokens for its cost."""
        by_shard = self._by_shard(sorted(speakers, key=lambda own: own.fed - len(own.ids)))

        def deal(size: PassSize) -> np.ndarray:
            """[shards, rows] token counts. The longest queues are served first."""
            counts = np.zeros((self.shards, size.rows), np.int32)
            for shard, queue in enumerate(by_shard):
                wants = [min(len(own.ids) - own.fed, size.length) for own in queue[: size.rows]]
                counts[shard, : len(wants)] = np.diff(np.minimum(np.cumsum([0, *wants]), size.width))
            return counts

        def worth(size: PassSize) -> float:
            reading_weights = 48 if self.weights.model.kernels.platform == "cpu" else 256  # in tokens
            return deal(size).sum() / (reading_weights + size.width + MIXING_COST * size.rows * size.length)

        size = max(pass_sizes(self.weights.model, self.slots), key=worth)
        counts = deal(size)
        self._run(self.programs.feed, self._rows(by_shard, counts, size.length), width=size.width)
        for queue, own_counts in zip(by_shard, counts.tolist(), strict=True):
            for own, count in zip(queue, own_counts, strict=False):
                own.fed += count
        self._count(int(counts.sum()), self.shards * size.width)

    def _pick(self, speakers: Sequence[Speaker]) -> None:
        choices = max(len(own.allowed) for own in speakers)
        pick = blank_pick(self.shards, self.slots, choices)._replace(temperature=self.temperature)
        for own in speakers:
            place = divmod(own.slot, self.slots)
            pick.adapter_ids[place], pick.uniforms[place] = own.adapter_id, own.uniforms(1)[0]
            if choices:
                pick.allowed[place][: len(own.allowed)] = own.allowed
        drawn = _by_token(self._run(self.programs.pick, pick), np.s_[:])
        for own in speakers:
            own.write(*drawn[own.slot])

    def _decode(self, speakers: Sequence[Speaker], most_steps: int) -> int:
        """Returns how many steps it took."""
        by_shard = self._by_shard(speakers)
        busy = np.array([len(queue) for queue in by_shard], np.int32)
        size = min(n for n in decode_sizes(self.weights.model.shape, self.slots) if n >= busy.max())
        rows = self._rows(by_shard, (np.arange(size) < busy[:, None]).astype(np.int32), 1)
        # Finished rows are idle until the loop ends. On a narrow base that costs less than more calls would.
        leave_at = busy // 2 if self.weights.model.shape.hidden < NARROW_BASE else busy * 3 // 4
        job = blank_decode(self.shards, size)._replace(
            rows=rows, leave_at=leave_at, temperature=self.temperature
        )
        if self._shares_pages(size):
            cached = [
                [(own.adapter_id, np.array(own.ids[self.prefix_length : own.fed])) for own in queue]
                for queue in by_shard
            ]
            job = job._replace(shared_pages=shared_pages(cached, size, self.programs.page_size))
        places = [((n, row), own) for n, queue in enumerate(by_shard) for row, own in enumerate(queue)]
        for place, own in places:
            job.room[place] = min(own.room, most_steps)
            job.uniforms[place][: own.room] = own.uniforms(DECODE_STEPS)
        drawn, steps = self._run(self.programs.decode, job)
        for place, own in places:
            for token, *recorded in _by_token(drawn, place):
                if token != NO_TOKEN:
                    own.fed += 1
                    own.write(token, *recorded)
        self._count(int((drawn.tokens != NO_TOKEN).sum()), int(steps.sum()) * size)
        return int(steps.max())

    def _shares_pages(self, rows: int) -> bool:
        """A GPU's pages are longer than most prompts."""
        model = self.weights.model
        return model.kernels.platform == "cpu" and model.shape.hidden >= NARROW_BASE and rows >= GROUP

    def _rows(self, by_shard: list[list[Speaker]], counts: np.ndarray, length: int) -> Feed:
        rows = blank_feed(*counts.shape, length)._replace(counts=counts)  # type: ignore[call-arg, arg-type]
        for shard, row in np.argwhere(counts):
            own, count = by_shard[shard][row], counts[shard, row]
            values = own.slot % self.slots, own.fed - self.prefix_length, own.adapter_id
            rows.slots[shard, row], rows.starts[shard, row], rows.adapter_ids[shard, row] = values
            rows.tokens[shard, row, :count] = own.ids[own.fed : own.fed + count]
        return rows

    def _by_shard(self, speakers: Sequence[Speaker]) -> list[list[Speaker]]:
        return [[own for own in speakers if own.slot // self.slots == n] for n in range(self.shards)]

    def _run(self, program: Any, inputs: Any, **options: Any) -> Any:
        self.cache, results = program(self.weights, self.cache, inputs, **options)
        return jax.tree.map(np.asarray, results)

    def _count(self, real: int, padded: int) -> None:
        self.counts.update(tokens_computed=real, padding_tokens=padded - real)


def _by_token(drawn: Drawn, index: Any) -> list[tuple]:
    """The arguments of `Speaker.write`, for each token at `index`."""
    return list(zip(*(leaf[index].ravel().tolist() for leaf in jax.tree.leaves(drawn)), strict=True))


def blank_feed(shards: int, rows: int, length: int) -> Feed:
    return Feed._make([np.zeros((shards, rows, length), np.int32), *np.zeros((4, shards, rows), np.int32)])


def blank_pick(shards: int, slots: int, choices: int) -> Pick:
    allowed = np.full((shards, slots, padded_choices(choices)), NO_TOKEN, np.int32) if choices else None
    uniforms = np.zeros((shards, slots, 2), np.float32)
    return Pick(np.zeros((shards, slots), np.int32), uniforms, allowed, np.zeros(shards, np.float32))


def blank_decode(shards: int, rows: int) -> Decode:
    room, uniforms = np.zeros((shards, rows), np.int32), np.zeros((shards, rows, DECODE_STEPS, 2), np.float32)
    leave_at, temperature = np.zeros(shards, np.int32), np.zeros(shards, np.float32)
    return Decode(blank_feed(shards, rows, 1), room, uniforms, leave_at, temperature)
