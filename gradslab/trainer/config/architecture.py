"""The model's shape, and what follows from it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's rule: long wavelengths are stretched by `factor`, and short ones are kept."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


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
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu_tanh"
    bias: bool = True
    tied: bool = True
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    qkv_bias: bool = False
    """The QKV projection has a bias although `bias` is off."""
    qk_norm: bool = False
    """Each query and key head is normalised before rope."""

    @classmethod
    def from_json(cls, saved: dict) -> "ModelConfig":
        scaling = saved["rope_scaling"]
        return cls(**{**saved, "rope_scaling": scaling and RopeScaling(**scaling)})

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
        biases = sum(self.qkv_sizes) * (self.bias or self.qkv_bias) + (self.up_size + 2 * width) * self.bias
        rows = self.padded_vocab_size * (1 if self.tied else 2) + self.max_positions * self.position_table
        return self.num_layers * (sum(self.block_matrices) + biases + norms) + (vectors + rows) * width

    def forward_flops(self, seq_length: int, causal: bool = True) -> int:
        """Of one sample. Backward takes twice as many."""
        matrices = self.num_layers * sum(self.block_matrices) + self.padded_vocab_size * self.hidden_size
        attention = self.num_layers * seq_length * self.qkv_sizes[0] * (1 if causal else 2)
        return 2 * seq_length * (matrices + attention)
