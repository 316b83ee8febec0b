"""The decoder-only language model of every family."""

from dataclasses import replace
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax import Array

from tribes_models.attention import Attention
from tribes_models.deltanet import GatedDeltaNet
from tribes_models.errors import ModelError
from tribes_models.kernels import XLA, Kernels
from tribes_models.kernels.products import COSTLY, precision_for, project
from tribes_models.layers import LayerLora, Linear, Mlp, RmsNorm
from tribes_models.layout import BatchLayout, Tree, append_tokens, take_tokens
from tribes_models.lora import HEAD, Lora
from tribes_models.moe import EXPERT_PATHS, Experts, SparseMlp
from tribes_models.parameters import Scope
from tribes_models.shape import ATTENTION, Shape


@struct.dataclass
class Cache:
    """The KV cache and DeltaNet states. A whole batch can continue a cache of one row, with no copy."""

    layers: tuple[Any, ...]  # one for each layer of the period, with a leading [repeats] axis
    mask: Array | None  # [batch, length] bool; None if no token was padding
    length: int = struct.field(pytree_node=False)


class Layer(nnx.Module):
    def __init__(self, scope: Scope, shape: Shape, index: int) -> None:
        kind, sparse = shape.layer_types[index], shape.is_sparse(index)
        self.input_norm = RmsNorm(scope / "input_layernorm", shape.hidden, shape)
        mixer, name = (Attention, "self_attn") if kind == ATTENTION else (GatedDeltaNet, "linear_attn")
        self.mixer = mixer(scope / name, shape)
        self.post_norms = shape.post_norms
        before_mlp = "pre_feedforward_layernorm" if shape.post_norms else "post_attention_layernorm"
        self.mlp_norm = RmsNorm(scope / before_mlp, shape.hidden, shape)
        if shape.post_norms:
            self.mixer_post_norm = RmsNorm(scope / "post_attention_layernorm", shape.hidden, shape)
            self.mlp_post_norm = RmsNorm(scope / "post_feedforward_layernorm", shape.hidden, shape)
        self.mlp = SparseMlp(scope / "mlp", shape) if sparse else Mlp(scope / "mlp", shape)

    def __call__(
        self, x: Array, lora: LayerLora, past: Any, layout: BatchLayout, experts: tuple[Any, ...] = ()
    ) -> tuple[Array, Any]:
        with jax.named_scope(type(self.mixer).__name__):
            mixed, cache = self.mixer(self.input_norm(x), lora, past, layout)
        x = layout.read(x) + (self.mixer_post_norm(mixed) if self.post_norms else mixed)
        with jax.named_scope("Mlp"):
            output = self.mlp(self.mlp_norm(x), lora, *experts)
            return x + (self.mlp_post_norm(output) if self.post_norms else output), cache

    def projections(self) -> dict[str, Linear]:
        return {module.path: module for _, module in nnx.iter_graph(self) if isinstance(module, Linear)}

    def adaptable_paths(self) -> set[str]:
        return {*self.projections(), *(EXPERT_PATHS if isinstance(self.mlp, SparseMlp) else ())}


_apply_layer = jax.jit(Layer.__call__)  # so that layers of one kind are traced once


class LanguageModel(nnx.Module):
    """Built from a `Shape` it holds only `ParameterSpec`s; `weights` replaces them with arrays.

    The stack is a pattern of layers (the period) that repeats. Weights are stacked over the repeats and
    scanned, so compile time does not grow with depth. An unrolled shape has one period: it compiles for
    longer, but copies neither weights nor activations in and out of stacks.
    """

    def __init__(self, shape: Shape, kernels: Kernels = XLA) -> None:
        self.shape, self.kernels = shape, kernels
        self.adapter: Lora | None = nnx.data(None)
        table, by_token = (shape.vocabulary, shape.hidden), (0, shape.vocabulary)
        # So that random embeddings have unit variance, whether or not they are scaled.
        role = "matrix" if shape.scaled_embedding else "embedding"
        self.embedding = Scope(kernels).param("embed_tokens.weight", table, role, split=by_token)
        depth, period = len(shape.layer_types), shape.period
        scopes = [Scope(kernels, layers=tuple(range(n, depth, period))) for n in range(period)]
        self.layers = nnx.List(Layer(scope, shape, n) for n, scope in enumerate(scopes))
        sparse = filter(shape.is_sparse, range(period))
        self.experts = nnx.Dict({str(n): Experts(scopes[n], shape) for n in sparse})
        self.norm = RmsNorm(Scope(kernels, "norm"), shape.hidden, shape)
        if not shape.tied_head:
            self.head = Scope(kernels).param("lm_head.weight", table, "matrix", split=by_token)

    def logits(self, tokens: Array, mask: Array | None = None, *, lora: Lora | None = None) -> Array:
        """[batch, length] -> [batch, length, vocabulary] float32. `mask` is 1 on real tokens."""
        return self._logits(*checked_inputs(tokens, mask, self.shape.vocabulary), lora)

    @jax.jit  # otherwise each call outside `jit` would compile the scan again
    def _logits(self, tokens: Array, mask: Array | None, lora: Lora | None) -> Array:
        return self.unembed(self.hidden(tokens, mask, lora=lora)[0], lora=lora)

    def embed(self, tokens: Array) -> Array:
        x = self.embedding[...][tokens].astype(self.activation_dtype)
        return x * self.shape.hidden**0.5 if self.shape.scaled_embedding else x

    @property
    def dtype(self) -> Any:
        return jax.tree.leaves(self.embedding)[0].dtype  # also of an abstract model

    @property
    def activation_dtype(self) -> Any:
        """To save one layer's bfloat16 activations in a scan, XLA on a CPU would rewrite all layers'."""
        return jnp.float32 if self.kernels.float32_results and self.shape.repeats > 1 else self.dtype

    def final_norm(self, x: Array) -> Array:
        return self.norm(x).astype(self.dtype)

    @property
    def head_table(self) -> Array:
        return (self.embedding if self.shape.tied_head else self.head)[...]

    def unembed(self, hidden: Array, *, lora: Lora | None = None) -> Array:
        """The output head: [batch, length, hidden] -> [batch, length, vocabulary] float32."""
        chex.assert_shape(hidden, (..., self.shape.hidden))
        lora = self.adapter if lora is None else lora
        with self.precision():
            logits = project(self.kernels, hidden, self.head_table)
            if lora is not None and HEAD in lora.factors:
                a, b = (lora.factors[HEAD][side][0].astype(hidden.dtype) for side in "ab")
                logits += (hidden @ a.mT * lora.scale) @ b.mT
        return logits.astype(jnp.float32)

    def hidden(
        self,
        tokens: Array,
        mask: Array | None = None,
        *,
        lora: Lora | None = None,
        cache: Cache | None = None,
        read_at: Array | None = None,
        keep_cache: bool = False,
        remat: bool = False,
        depths: Array | Tree | None = None,
    ) -> tuple[Array, Cache | None]:
        """The final hidden states, [batch, length, hidden], or only those at `read_at` [batch, reads].

        Padding may be anywhere: it does not affect the real tokens, and its own outputs are meaningless.
        `lora` replaces the adapter that the model was loaded with. With `depths` [batch, length], or a
        whole `Tree`, each row is a prefix tree of sequences, and has no mask and leaves no cache.
        """
        if depths is not None and (mask is not None or keep_cache):
            raise ModelError("Rows with depths can neither have a mask nor keep a cache.")
        tokens, tree = jnp.asarray(tokens), None
        if isinstance(depths, Tree):
            tree, depths = depths, depths.depths
        chex.assert_rank(tokens, 2)
        batch, length = tokens.shape
        chex.assert_equal_shape([jnp.asarray(x) for x in (tokens, mask, depths) if x is not None])
        if read_at is not None:
            chex.assert_shape(read_at, ({1, batch}, None))
        lengths = None
        if mask is not None:  # compact the real tokens to the left; `read_at` restores the order
            order = jnp.argsort(jnp.asarray(mask) == 0, axis=1, stable=True)
            tokens, lengths = take_tokens(tokens, order), jnp.sum(jnp.asarray(mask) != 0, axis=1)
            moved_to = jnp.argsort(order, axis=1)
            read_at = moved_to if read_at is None else take_tokens(moved_to, read_at)

        cache_mask, past_length = (None, 0) if cache is None else (cache.mask, cache.length)
        start = past_length if cache_mask is None else cache_mask.sum(axis=1, keepdims=True)
        if tree is None and depths is not None:
            tree = Tree.of(depths, self.shape.conv_window)
        positions = start + (jnp.arange(length)[None] if depths is None else depths)
        layout = BatchLayout(positions, lengths, cache_mask, read_at, keep_cache, tree=tree)
        with self.precision():
            x = self.embed(tokens)
            x, layers = self._run_layers(x, self.adapter if lora is None else lora, cache, layout, remat)
        if not keep_cache:
            return self.final_norm(x), None
        kept_mask = None
        if lengths is not None or cache_mask is not None:
            new = jnp.arange(length) < (jnp.full(batch, length) if lengths is None else lengths)[:, None]
            old = jnp.ones((1, past_length), bool) if cache_mask is None else cache_mask
            kept_mask = append_tokens(old, new)
        return self.final_norm(x), Cache(layers, kept_mask, past_length + length)

    def precision(self) -> Any:
        return jax.default_matmul_precision(precision_for(self.embedding[...]))

    def _run_layers(
        self, x: Array, lora: Lora | None, cache: Cache | None, layout: BatchLayout, remat: bool
    ) -> tuple[Array, tuple[Any, ...]]:
        def run_period(last_layout: BatchLayout, x: Array, period: tuple[Any, ...]) -> tuple[Array, tuple]:
            caches = []
            for index, (layer, layer_lora, past, repeat, sliding) in enumerate(period, start=1):
                layer_layout = last_layout if index == len(period) else replace(layout, read_at=None)
                experts = () if repeat is None else (self.experts[str(index - 1)], repeat)
                apply = partial(_apply_layer, layout=replace(layer_layout, sliding=sliding), experts=experts)
                x, new_cache = self._checkpointed(apply, remat)(layer, x, layer_lora, past)
                caches.append(new_cache)
            return x, tuple(caches)

        shape = self.shape
        pasts = (None,) * shape.period if cache is None else cache.layers
        repeats = [jnp.arange(shape.repeats) if shape.is_sparse(n) else None for n in range(shape.period)]
        stacked = tuple(
            zip(self.layers, self.lora_by_layer(lora), pasts, repeats, self.sliding_by_layer(), strict=True)
        )
        if shape.repeats == 1:  # with no scan, the last layer can skip the positions not in `read_at`
            x, caches = run_period(layout, x, jax.tree.map(lambda leaf: leaf[0], stacked))
            return x, jax.tree.map(lambda leaf: leaf[None], caches)
        x, caches = jax.lax.scan(partial(run_period, replace(layout, read_at=None)), x, stacked)
        return layout.read(x), caches

    def _checkpointed(self, layer: Any, remat: bool) -> Any:
        """Gradient checkpointing: with `remat`, a layer saves only its input."""
        if remat:
            return jax.checkpoint(layer)
        if self.shape.repeats == 1:
            return layer
        # A scan copies every residual into a stack and out again. Saving only the projections' outputs
        # takes a third of the memory, and recomputing the cheap work between them is faster than that copy.
        return jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(COSTLY))

    def sliding_by_layer(self) -> list[Array | None]:
        """`BatchLayout.sliding` for each layer of the period: [repeats] bool, or None if they all agree."""
        flags = np.isin(range(len(self.shape.layer_types)), self.shape.sliding_layers)
        return [
            jnp.asarray(own) if len(set(own)) > 1 else None for own in flags.reshape(-1, self.shape.period).T
        ]

    def lora_by_layer(self, lora: Lora | None) -> list[dict[str, Any]]:
        """Regroup the factors by layer of the period, with a leading [repeats] axis, as the weights are."""
        by_layer: list[dict[str, Any]] = [{} for _ in self.layers]
        if lora is not None:
            projections, dtype = [layer.adaptable_paths() for layer in self.layers], self.activation_dtype
            for path, factor in lora.factors.items():
                indices = [index for index, paths in enumerate(projections) if path in paths]
                if not indices:
                    continue
                a, b = (
                    jnp.unstack(x.astype(dtype).reshape(-1, len(indices), *x.shape[1:]), axis=1)
                    for x in (jnp.asarray(factor["a"]), jnp.asarray(factor["b"]) * lora.scale)
                )
                for nth, index in enumerate(indices):
                    by_layer[index][path] = {"a": a[nth], "b": b[nth]}
        return by_layer


def checked_inputs(tokens: Any, mask: Any, vocabulary: int) -> tuple[Any, Any]:
    """Both as arrays. JAX would silently clamp a bad id. Under `jit` only shapes and dtypes are checked."""
    tokens, mask = (x if x is None or isinstance(x, jax.Array) else np.asarray(x) for x in (tokens, mask))
    if tokens.ndim != 2 or tokens.size == 0:
        raise ModelError(f"The tokens have shape {tokens.shape}; give [batch, length], with neither 0.")
    if not np.issubdtype(tokens.dtype, np.integer):
        raise ModelError(f"The tokens are {tokens.dtype}; give integers.")
    if mask is not None and mask.shape != tokens.shape:
        raise ModelError(f"The mask has shape {mask.shape}, but the tokens have {tokens.shape}.")
    if _is_concrete(mask) and not np.isin(mask, (0, 1)).all():
        raise ModelError(
            "The mask must be 1 on real tokens and 0 on padding. Sequences cannot be packed into one row; "
            "give each its own."
        )
    if _is_concrete(tokens) and (mask is None or _is_concrete(mask)):
        real = np.asarray(tokens)[... if mask is None else np.asarray(mask) != 0]
        if (wrong := real[(real < 0) | (real >= vocabulary)]).size:
            raise ModelError(f"The token {wrong[0]} is not in the vocabulary, from 0 to {vocabulary - 1}.")
    return tokens, mask


def _is_concrete(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return x is not None
