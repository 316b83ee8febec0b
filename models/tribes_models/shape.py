"""A base model's architecture, as sizes and features. `hf_config` reads it from a config.json."""

from dataclasses import dataclass

ATTENTION = "full_attention"
DELTANET = "linear_attention"
SLIDING = "sliding_attention"  # in a config.json. In a `Shape` it is ATTENTION, and among `sliding_layers`
SILU, GELU = "silu", "gelu_pytorch_tanh"
MAX_LAYERS = MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Shape:
    """Runs store it, so a new field goes after `dense_layers`, with a default that keeps old behaviour."""

    family: str  # a `Family.name`. Layers never read it
    vocabulary: int
    hidden: int
    mlp_width: int
    layer_types: tuple[str, ...]
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    norm_eps: float
    tied_head: bool
    context: int
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    conv_width: int = 0
    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    renormalise_routing: bool = False
    dense_layers: tuple[int, ...] = ()  # those with a plain MLP, in a model that has experts
    qk_norm: bool = False  # RMSNorm on each head's queries and keys
    gated_attention: bool = False  # q_proj also computes a sigmoid gate on the attention output
    norm_offset: bool = False  # RMSNorm scales by 1 + weight
    unrolled: bool = False  # compile each layer separately, instead of scanning over them
    qkv_bias: bool = False
    activation: str = SILU  # of the dense MLP
    post_norms: bool = False  # RMSNorm on the outputs of attention and of the MLP too
    scaled_embedding: bool = False  # embeddings are multiplied by sqrt(hidden)
    query_scalar: float = 0  # attention scores are divided by its square root, and not by head_dim's
    shared_expert: bool = False  # beside the experts, a gated MLP of `mlp_width` for every token
    sliding_layers: tuple[int, ...] = ()
    window: int = 0  # how many tokens a token sees in those layers, itself included
    sliding_rope_theta: float = 0  # if set, those layers have this theta, and no scaling
    rope_scaling: str = "default"  # or "linear", "llama3" or "yarn"
    rope_factor: float = 1  # the lowest frequencies are divided by it
    original_context: int = 0  # the length that the unscaled frequencies were trained at
    rope_rotations: tuple[float, ...] = ()  # within that length, at the two ends of the scaling's ramp
    rope_attention_factor: float = 1  # multiplies the sines and cosines

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    @property
    def conv_window(self) -> int:
        """How many earlier tokens the DeltaNet's convolution reads."""
        return max(self.conv_width - 1, 0)

    @property
    def stated_layer_types(self) -> list[str]:
        """As a config.json has them."""
        return [SLIDING if n in self.sliding_layers else kind for n, kind in enumerate(self.layer_types)]

    @property
    def period(self) -> int:
        """The length of the shortest pattern of layers that, repeated, gives the whole stack.

        Windows are no part of it: Gemma 3's pattern of 6 does not divide its 26, 34 or 62 layers.
        """
        if self.unrolled:
            return len(self.layer_types)
        kinds = [(kind, self.is_sparse(layer)) for layer, kind in enumerate(self.layer_types)]
        return next(n for n in range(1, len(kinds) + 1) if kinds == kinds[:n] * (len(kinds) // n))

    @property
    def repeats(self) -> int:
        return len(self.layer_types) // self.period
