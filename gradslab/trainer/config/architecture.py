"""The model's shape, and what follows from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Activation = Literal["gelu", "gelu_tanh", "swiglu", "squared_relu"]
_ACTIVATION_NAMES = {
    "gelu": "GELU (erf)",
    "gelu_tanh": "GELU (tanh)",
    "swiglu": "SwiGLU",
    "squared_relu": "squared ReLU",
}


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's rule: long wavelengths are stretched by `factor`, and short ones are kept."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class HubSettings:
    """What an imported model's folder says besides its shape. Training only carries it to the export."""

    model_type: str
    token_ids: dict[str, Any]
    """config.json's bos_token_id, eos_token_id and pad_token_id."""
    generation: dict[str, Any] | None = None
    """generation_config.json."""
    eod: int | None = None
    """The end id of the folder's own tokenizer, which the two files need not name."""

    @property
    def end_ids(self) -> set[int]:
        named = (source.get("eos_token_id") for source in (self.token_ids, self.generation or {}))
        return {end for ids in named if ids is not None for end in (ids if isinstance(ids, list) else [ids])}

    def suits(self, eod: int) -> bool:
        """Whether the ids still hold for a tokenizer with that end id. A run may have changed tokenizers."""
        return eod == self.eod or eod in self.end_ids or not self.end_ids


@dataclass(frozen=True)
class ModelConfig:
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    ffn_hidden_size: int
    vocab_size: int
    """The ids that mean something."""
    padded_vocab_size: int
    max_positions: int
    position_table: bool = True
    rotary_size: int = 0
    """How many of a head's dimensions rope turns; 0 without rope."""
    rotary_base: float = 10000.0
    rope_scaling: RopeScaling | None = None
    normalization: str = "LayerNorm"
    norm_epsilon: float = 1e-5
    norm_offset: bool = False
    """Gains are stored as offsets from 1."""
    activation: Activation = "gelu_tanh"
    bias: bool = True
    tied: bool = True
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    qkv_bias: bool = False
    """The QKV projection has a bias although `bias` is off."""
    qk_norm: bool = False
    """Each query and key head is normalised before rope."""
    out_bias: bool = False
    """Attention's output projection has a bias although `bias` is off."""
    rotary_interleaved: bool = False
    """Rope pairs neighbouring dimensions, instead of i with i + rotary_size / 2."""
    rope_interpolation: float = 1.0
    """Rope divides positions by this."""
    window: int | None = None
    """How many tokens a query sees, its own included, as Transformers counts."""
    full_layers: tuple[int, ...] = ()
    """The layers, from 0, that have no window although others do."""
    embedding_dropout: float | None = None
    """None for `hidden_dropout`."""
    z_loss: float = 0.0
    """The weight in the loss of the squared logarithm of the softmax's denominator."""
    hub: HubSettings | None = field(default=None, compare=False)

    @classmethod
    def from_json(cls, saved: dict) -> "ModelConfig":
        scaling, hub = saved["rope_scaling"], saved.get("hub")
        nested: dict[str, Any] = {
            "rope_scaling": scaling and RopeScaling(**scaling),
            "full_layers": tuple(saved.get("full_layers", ())),
            "hub": hub and HubSettings(**hub),
        }
        return cls(**saved | nested)

    @property
    def windows(self) -> list[int | None]:
        """Each layer's."""
        return [None if layer in self.full_layers else self.window for layer in range(self.num_layers)]

    @property
    def biases(self) -> tuple[bool, bool, bool]:
        """Whether the QKV projection, attention's output projection and the MLP have them."""
        return self.bias or self.qkv_bias, self.bias or self.out_bias, self.bias

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]

    @property
    def up_size(self) -> int:
        """Rows of the first MLP matrix, which holds SwiGLU's gate too."""
        return self.ffn_hidden_size * (2 if self.activation == "swiglu" else 1)

    @property
    def block_matrices(self) -> list[int]:
        """Elements of a block's four matrices."""
        rows = [sum(self.qkv_sizes), self.qkv_sizes[0], self.up_size, self.ffn_hidden_size]
        return [row * self.hidden_size for row in rows]

    @property
    def parameters(self) -> int:
        width = self.hidden_size
        vectors = 2 if self.normalization == "LayerNorm" else 1
        norms = 2 * vectors * (width + self.head_size * self.qk_norm)
        in_qkv, in_out, in_mlp = self.biases
        biases = sum(self.qkv_sizes) * in_qkv + width * in_out + (self.up_size + width) * in_mlp
        rows = self.padded_vocab_size * (1 if self.tied else 2) + self.max_positions * self.position_table
        return self.num_layers * (sum(self.block_matrices) + biases + norms) + (vectors + rows) * width

    def forward_flops(self, seq_length: int, causal: bool = True) -> int:
        """Of one sample. Backward takes twice as many."""
        matrices = self.num_layers * sum(self.block_matrices) + self.padded_vocab_size * self.hidden_size
        attention = self.num_layers * seq_length * self.qkv_sizes[0] * (1 if causal else 2)
        return 2 * seq_length * (matrices + attention)

    def describe_layers(self) -> str:
        positions = [f"{self.max_positions} learned positions"] * self.position_table
        if self.rotary_size:
            rope = [f"base {self.rotary_base:g}", f"{self.rotary_size} dimensions"]
            rope += [f"scaled by {self.rope_scaling.factor:g}"] if self.rope_scaling else []
            rope += [f"interpolated by {self.rope_interpolation:g}"] * (self.rope_interpolation != 1)
            rope += ["interleaved"] * self.rotary_interleaved
            positions.append(f"rope ({', '.join(rope)})")
        lone = " and ".join(["QKV"] * self.qkv_bias + ["attention output"] * self.out_bias)
        windowed = self.num_layers - len(self.full_layers)
        parts = [
            self.normalization,
            self.qk_norm and "QK norm",
            " and ".join(positions) or "no positions",
            self.window and f"a window of {self.window} tokens in {windowed} layer(s)",
            f"{_ACTIVATION_NAMES[self.activation]} of width {self.ffn_hidden_size}",
            "biases" if self.bias else f"{lone or 'no'} biases",
            "tied output" if self.tied else "untied output",
            f"dropout {self.hidden_dropout:g} (attention {self.attention_dropout:g})",
            self.z_loss and f"z-loss {self.z_loss:g}",
        ]
        return ", ".join(str(part) for part in parts if part)
