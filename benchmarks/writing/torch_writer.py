"""The `write` loop in PyTorch: transformers' `generate`, a PEFT adapter and AdamW.

It shares the world, the chat's bookkeeping, the filters and the random draws with tribes-jax, so from the
same weights both play the same episodes.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import peft
import torch
import transformers

from benchmarks.torch_layers import Past, compiled_layer, pulled_back_once, run_layer, run_layers
from benchmarks.torch_policy import DEVICE
from tribes_jax.agents.write.agent import WriteAgent
from tribes_jax.agents.write.programs import DRAW_BLOCK
from tribes_jax.agents.write.speaker import Speaker
from tribes_jax.agents.write.transcript import Transcript
from tribes_jax.config.schema import Config
from tribes_jax.envs.text_protocol import LEARNER, Task, TextWorld
from tribes_jax.rl.write.batches import Example, equal_examples


def load_policy(config: Config, folder: str, tensors: Mapping[str, np.ndarray]) -> peft.PeftModel:
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, config.model.dtype))
    lora = peft.LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=config.lora.targets
    )
    policy = peft.get_peft_model(base, lora).to(DEVICE).eval()
    named = {f"base_model.model.model.{name}": torch.tensor(tensor) for name, tensor in tensors.items()}
    assert not peft.set_peft_model_state_dict(policy, named).unexpected_keys
    return policy


def compile_for_sampling(policy: peft.PeftModel) -> None:
    """All of each layer but its attention, whose growing cache would compile every layer apart."""
    for layer in policy.get_base_model().model.layers:
        for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.mlp):
            part.compile(dynamic=True)


class Choose(transformers.LogitsProcessor):
    """Samples each row's next token with its speaker's random numbers, and records the log-probability."""

    def __init__(self, speakers: Sequence[Speaker], temperature: float) -> None:
        self.speakers, self.temperature = speakers, temperature
        self.places = [len(own.ids) - own.written for own in speakers]  # of the token that is due

    def __call__(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = []
        for row, own in enumerate(self.speakers):
            if own.writing and self.places[row] == len(own.ids):
                offered = scores[row, list(own.allowed)] if own.allowed else scores[row]
                logprobs = torch.log_softmax(offered / self.temperature, dim=0).cpu()
                choice = _draw(logprobs.exp(), own.uniforms(1)[0])
                own.write(own.allowed[choice] if own.allowed else choice, float(logprobs[choice]))
            tokens.append(own.ids[min(self.places[row], len(own.ids) - 1)])
            self.places[row] += 1
        chosen = torch.tensor(tokens, device=scores.device)[:, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


def _draw(probabilities: torch.Tensor, uniforms: np.ndarray) -> int:
    def invert(weights: torch.Tensor, uniform: float) -> int:
        cumulative = weights.cumsum(0)
        return min(int((cumulative <= uniform * cumulative[-1]).sum()), len(weights) - 1)

    blocks = torch.nn.functional.pad(probabilities, (0, -len(probabilities) % DRAW_BLOCK)).view(
        -1, DRAW_BLOCK
    )
    block = invert(blocks.sum(1), float(uniforms[0]))
    return block * DRAW_BLOCK + invert(blocks[block], float(uniforms[1]))


class TorchSampler:
    """One batched `generate` for each turn, on the cache of the last. Finished episodes leave the batch."""

    def __init__(self, agent: WriteAgent, policy: peft.PeftModel, slots: int) -> None:
        self.agent, self.policy, self.slots = agent, policy, slots

    @torch.inference_mode()
    def play(
        self, world: TextWorld, tasks: Sequence[Task], keys: Sequence[tuple[int, ...]]
    ) -> list[Transcript]:
        batches = [slice(first, first + self.slots) for first in range(0, len(tasks), self.slots)]
        prefix = self._prefix() if self.agent.chat.shared_prefix.ids else None
        return [episode for own in batches for episode in self._play(world, tasks[own], keys[own], prefix)]

    def _prefix(self) -> tuple:
        """Its ids and its cache, as one row."""
        ids = torch.tensor([self.agent.chat.shared_prefix.ids], device=DEVICE)
        return ids, self.policy.get_base_model().model(input_ids=ids, use_cache=True).past_key_values

    def _play(
        self, world: TextWorld, tasks: Sequence[Task], keys: Sequence[tuple], prefix: tuple | None
    ) -> list[Transcript]:
        episodes = world.start(tasks)
        speakers = [Speaker(self.agent, key, LEARNER, 0, 0) for key in keys]
        rows, history = list(range(len(tasks))), None
        if prefix:
            ids, cache = prefix[0].expand(len(rows), -1), copy.deepcopy(prefix[1])
            cache.batch_repeat_interleave(len(rows))
            history = ids, torch.ones_like(ids), cache
        while True:
            for episode, own in zip(episodes, speakers, strict=True):
                if episode.requests and not own.overflowed:
                    own.begin_reply(episode.requests[0])
                if episode.requests and own.overflowed:
                    episode.overflow(LEARNER)
            staying = [n for n, row in enumerate(rows) if episodes[row].requests]
            if not staying:
                break
            if history and len(staying) < len(rows):
                history[2].batch_select_indices(torch.tensor(staying, device=DEVICE))
                history = history[0][staying], history[1][staying], history[2]
            rows = [rows[n] for n in staying]
            history = self._generate([speakers[row] for row in rows], history)
            replying = [row for row in rows if not speakers[row].overflowed]
            world.advance(
                [episodes[row] for row in replying], [[speakers[row].take_reply()] for row in replying]
            )
        return [own.transcript(one.task, one.outcome()) for own, one in zip(speakers, episodes, strict=True)]

    def _generate(self, speakers: Sequence[Speaker], history: tuple | None) -> tuple:
        """`history` is the padded ids so far, their mask and their cache."""
        chat, settings = self.agent.chat, self.agent.settings
        starts = [len(own.ids) - own.written for own in speakers]
        new = [
            own.ids[own.fed if history else 0 : start] for own, start in zip(speakers, starts, strict=True)
        ]
        width = max(map(len, new))
        ids = torch.tensor([[chat.end] * (width - len(own)) + list(own) for own in new], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in new], device=DEVICE)
        if history:
            ids, mask = torch.cat([history[0], ids], 1), torch.cat([history[1], mask], 1)
        output = self.policy.generate(
            input_ids=ids,
            attention_mask=mask,
            past_key_values=history and history[2],
            logits_processor=[Choose(speakers, settings.temperature)],
            do_sample=False,
            max_new_tokens=settings.max_reply_tokens,
            eos_token_id=sorted(chat.stop),
            pad_token_id=chat.end,
            return_dict_in_generate=True,
        )
        steps = output.sequences.shape[1] - ids.shape[1] - 1  # the last token is not in the cache yet
        for own, start in zip(speakers, starts, strict=True):
            own.fed = min(len(own.ids), start + steps)
        kept = torch.tensor([own.fed - start for own, start in zip(speakers, starts, strict=True)])
        mask = torch.cat([mask, (torch.arange(steps) < kept[:, None]).to(mask)], 1)
        return output.sequences[:, :-1], mask, output.past_key_values


class TorchLearner:
    """Prime-RL's loss with ECHO. All rows share the prefix, equal episodes share a row, rows are sorted by
    length, and logits are computed only for tokens in the loss."""

    def __init__(self, config: Config, policy: peft.PeftModel, compiled: bool) -> None:
        self.config, self.policy, optim = config, policy, config.optim
        run = compiled_layer(dynamic=True) if compiled else run_layer
        self.hidden = partial(run_layers, policy.get_base_model().model, run)
        self.trained = [weight for weight in policy.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trained, optim.lr, (optim.beta1, optim.beta2), optim.eps, optim.weight_decay, fused=True
        )

    def backward(self, examples: Sequence[Example], microbatch: int) -> float:
        """Returns the loss."""
        self.optimizer.zero_grad()
        counts = [max(1, sum(int(own[part].sum()) for own in examples)) for part in (1, 2)]
        ordered = sorted(equal_examples(examples), key=lambda numbers: -examples[numbers[0]].length)
        total, first = 0.0, examples[0].transcript
        prefix = torch.tensor(first.ids[None, : first.prefix_length], device=DEVICE).long()
        with pulled_back_once(self.hidden(prefix, keep=True)[1] if first.prefix_length else []) as pasts:
            for start in range(0, len(ordered), microbatch):
                members = ordered[start : start + microbatch]
                copies = torch.tensor([len(numbers) for numbers in members], device=DEVICE)
                loss = self._loss(pasts, [examples[numbers[0]] for numbers in members], copies, *counts)
                loss.backward()
                total += loss.item()
        return total

    def step(self) -> float:
        """Returns the gradient's norm."""
        norm = torch.nn.utils.clip_grad_norm_(self.trained, self.config.optim.max_grad_norm or torch.inf)
        self.optimizer.step()
        return float(norm)

    def _loss(
        self,
        pasts: list[Past],
        examples: Sequence[Example],
        copies: torch.Tensor,
        written_count: int,
        observed_count: int,
    ) -> torch.Tensor:
        settings, model = self.config.loss, self.policy.get_base_model()
        prefix = examples[0].transcript.prefix_length
        length = prefix + max(own.length for own in examples)

        def padded(rows: list[np.ndarray]) -> torch.Tensor:
            rows = [np.pad(row[:length], (0, max(0, length - len(row)))) for row in rows]
            return torch.tensor(np.stack(rows), device=DEVICE)

        ids = padded([own.transcript.ids for own in examples]).long()
        written, observed = (padded([own[part] for own in examples]) for part in (1, 2))
        rows, places = torch.nonzero(written | observed, as_tuple=True)
        hidden = self.hidden(ids[:, prefix:-1], pasts)[0]
        logits = model.lm_head(hidden[rows, places - prefix - 1]).float() / self.config.agent.temperature
        if self.config.agent.menu:
            barred = torch.zeros_like(logits, dtype=torch.bool)
            for n, (row, place) in enumerate(zip(rows.tolist(), places.tolist(), strict=True)):
                if allowed := examples[row].transcript.allowed.get(place):
                    barred[n] = True
                    barred[n, list(allowed)] = False
            logits = logits.masked_fill(barred, -torch.inf)
        logprobs = -torch.nn.functional.cross_entropy(logits, ids[rows, places], reduction="none")

        own, mine = logprobs[written[rows, places]], written.nonzero(as_tuple=True)
        sampler = padded([one.transcript.logprobs for one in examples])[mine]
        advantage = torch.tensor([one.advantage for one in examples], device=DEVICE)[mine[0]]
        gap = own.exp() - sampler.exp()
        kept = torch.where(advantage > 0, gap <= settings.mask_high, gap >= -settings.mask_low)
        policy = -advantage * kept * (own - sampler).exp() + settings.sampler_kl * (own - sampler) ** 2
        echo = -settings.echo * (copies[rows] * logprobs)[observed[rows, places]].sum()
        return (copies[mine[0]] * policy).sum() / written_count + echo / observed_count
