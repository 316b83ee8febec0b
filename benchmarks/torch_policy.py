"""The `choose` policy in PyTorch: transformers' Qwen3.5, a PEFT adapter and a pointer head."""

import copy
import os
from itertools import chain

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.qwen3_5 import modeling_qwen3_5

from tribes_jax.agents.prompts import Prompt
from tribes_jax.agents.settings import LoraSettings
from tribes_models.base import Base
from tribes_models.pointer import WIDTH
from tribes_models.weights import published_slots, random_tensor

DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("JAX_PLATFORMS") != "cpu" else "cpu"


def tune_torch() -> None:
    """What transformers' and torch's defaults would cost the peer on this job."""
    torch._dynamo.config.recompile_limit = 64  # all layers share one function, which has many variants
    chunked = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def in_fitting_chunks(query, *others, **options):  # by default a short row is padded to 64 tokens
        if query.shape[1] < 64:  # not `min`, whose symbolic form torch.compile cannot order
            options["chunk_size"] = query.shape[1]
        return chunked(query, *others, **options)

    if DEVICE == "cpu":
        modeling_qwen3_5.torch_chunk_gated_delta_rule = in_fitting_chunks


def load_base(base: Base, dtype: torch.dtype) -> torch.nn.Module:
    """The same weights as `base.load`, frozen. transformers takes up FLA's kernels if they are installed."""
    shape = base.shape
    rotated = shape.rotary_dim // 2
    config = transformers.Qwen3_5TextConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=len(shape.layer_types),
        layer_types=list(shape.layer_types),
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        linear_num_key_heads=shape.delta_key_heads,
        linear_num_value_heads=shape.delta_value_heads,
        linear_key_head_dim=shape.delta_key_dim,
        linear_value_head_dim=shape.delta_value_dim,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": shape.rope_theta,
            "partial_rotary_factor": shape.rotary_dim / shape.head_dim,
            "mrope_section": [rotated - 2 * (rotated // 3), rotated // 3, rotated // 3],
        },
        attn_implementation="sdpa",
    )
    with torch.device("meta"):
        model = transformers.Qwen3_5TextModel(config)
    if base.random_weights or base.folder is None:
        slots = published_slots(shape)
        weights = {name: torch.from_numpy(random_tensor(slot, name, 0)) for name, slot in slots.items()}
    else:
        stored = load_file(base.folder / "model.safetensors")
        weights = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    model.load_state_dict({name: tensor.to(dtype) for name, tensor in weights.items()}, assign=True)
    model.rotary_emb = type(model.rotary_emb)(config)
    return model.requires_grad_(False).to(DEVICE).eval()


class LayerCache:
    """One layer's past, for transformers' layers. Their own cache writes in place, which breaks autograd."""

    def __init__(self, past: dict[str, torch.Tensor], rows: int) -> None:
        self.past = {name: tensor.expand(rows, *tensor.shape[1:]) for name, tensor in past.items()}
        self.new: dict[str, torch.Tensor] = {}

    def update(self, keys, values, *_, **__):
        self.new = {"keys": keys, "values": values}
        return tuple(
            torch.cat([self.past[name], new], 2) if self.past else new for name, new in self.new.items()
        )

    def update_conv_state(self, inputs, *_, conv_kernel_size, **__):
        self.new["conv"] = inputs[..., 1 - conv_kernel_size :]
        return torch.cat([self.past["conv"], inputs], -1) if self.past else inputs

    def update_recurrent_state(self, state, *_, **__):
        self.new["state"] = state

    def get_conv_state(self, *_, **__):
        return self.past.get("conv")

    def get_recurrent_state(self, *_, **__):
        return self.past.get("state")

    def get_recurrent_states_to_keep(self, *_):
        return 0


class TorchPolicy(torch.nn.Module):
    """One bank. Banks share the base's tensors, so changing faction costs nothing."""

    def __init__(self, base: torch.nn.Module, lora: LoraSettings, prompt: Prompt) -> None:
        super().__init__()
        view = copy.deepcopy(base, memo={id(weight): weight for weight in base.parameters()})
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets))
        self.model = peft.get_peft_model(view, config, autocast_adapter_dtype=False).base_model.model
        self.query = torch.nn.Linear(base.config.hidden_size, WIDTH, device=DEVICE)
        self.key = torch.nn.Linear(base.config.hidden_size, WIDTH, device=DEVICE)
        self.key.bias.requires_grad_(False)
        with torch.no_grad():
            self.query.weight.mul_(0.01)
            self.query.bias.zero_()
        self.prompt = prompt

    def compile_layers(self, dynamic: bool) -> None:
        for layer in self.model.layers:
            layer.compile(dynamic=dynamic)

    def hidden(
        self, tokens: torch.Tensor, caches: list[LayerCache] | None = None, seen: int = 0
    ) -> torch.Tensor:
        """Rows are padded on the right, so only a continued prefix needs a mask."""
        x = self.model.embed_tokens(tokens)
        positions = torch.arange(seen, seen + tokens.shape[1], device=DEVICE)
        rotary = self.model.rotary_emb(x, positions.expand(3, 1, -1))
        visible = positions[:, None] >= torch.arange(seen + tokens.shape[1], device=DEVICE)
        for n, layer in enumerate(self.model.layers):
            mask = visible[None, None] if seen and hasattr(layer, "self_attn") else None
            x = layer(x, position_embeddings=rotary, attention_mask=mask, cache=caches and caches[n])
        return self.model.norm(x)

    def prefix(self) -> list[dict[str, torch.Tensor]]:
        """Each layer's cache, and last the options' keys. Empty in the `kev` layout."""
        if not self.prompt.prefix:
            return []
        caches = [LayerCache({}, 1) for _ in self.model.layers]
        hidden = self.hidden(torch.tensor([self.prompt.prefix], device=DEVICE), caches)[0]
        options = hidden[torch.as_tensor(self.prompt.option_places)]
        return [*(cache.new for cache in caches), {"options": self.key(options.float())}]

    def log_probabilities(
        self, prefix: list[dict[str, torch.Tensor]], facts: list[list[int]]
    ) -> torch.Tensor:
        """[decisions, questions, most options]. Rows are padded only to the longest among them."""
        prompt, slots = self.prompt, self.prompt.rows.slots
        opening, fact_slots = ([], slots[:-1]) if prefix else (slots[0][0], slots[1:-1])
        states = [list(chain(opening, *map(list.__getitem__, fact_slots, chosen))) for chosen in facts]
        rows = [state + tail for state in states for tail in slots[-1]]
        longest = max(map(len, rows))
        tokens = torch.tensor([row + [0] * (longest - len(row)) for row in rows], device=DEVICE)
        ends = torch.tensor([len(row) for row in rows])[:, None]
        each = torch.arange(len(rows))[:, None]
        if prefix:
            hidden = self.hidden(
                tokens, [LayerCache(past, len(rows)) for past in prefix[:-1]], len(prompt.prefix)
            )
            decisions, keys = (
                hidden[each, ends + torch.as_tensor(prompt.decision_places)],
                prefix[-1]["options"],
            )
        else:
            hidden = self.hidden(tokens)
            decisions = hidden[each, ends - 1].reshape(len(facts), len(slots[-1]), -1)
            options = hidden[each, ends + torch.as_tensor(prompt.option_places).repeat(len(facts), 1)]
            keys = self.key(options.float()).reshape(len(facts), *prompt.option_places.shape, -1)
        logits = torch.einsum("...qow,...qw->...qo", keys, self.query(decisions.float())) / WIDTH**0.5
        missing = torch.arange(logits.shape[-1]) >= torch.tensor(prompt.option_counts)[:, None]
        return logits.masked_fill(missing.to(DEVICE), -1e30).log_softmax(-1)
