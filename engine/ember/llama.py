"""The Llama architecture. torch multiplies matrices and attends to prompts; ember does the rest."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, scaled_dot_product_attention

from ember import kernels
from ember.batch import Batch
from ember.cache import PagedCache
from ember.checkpoint import Config, Rope, Weights
from ember.errors import InputError

Projection = tuple[Tensor, Tensor | None]  # weight and bias


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Projection
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class Llama:
    """A model's weights on one device, and its forward pass."""

    def __init__(
        self, folder: Path, config: Config, context: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config = config
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_size
        heads, kv_heads = config.num_attention_heads, config.kv_heads
        if size % 8 or not 0 < size <= kernels.MAX_HEAD_DIM or heads % kv_heads:
            raise InputError(
                f"{folder} has {heads} heads of size {size}, on {kv_heads} KV heads\n"
                f"  ember needs a size that is a multiple of 8 up to {kernels.MAX_HEAD_DIM}, "
                "and groups of equal size."
            )
        weights = Weights(folder)

        def read(name: str, *shape: int) -> Tensor:
            return weights.read(name, *shape).to(device, dtype)

        def projection(prefix: str, inputs: int, biased: bool, **parts: int) -> Projection:
            """Join projections of one input, so that they take one matrix product."""
            names = [(f"{prefix}.{part}_proj", outputs) for part, outputs in parts.items()]
            weight = torch.cat([read(f"{name}.weight", rows, inputs) for name, rows in names])
            if not biased:
                return weight, None
            return weight, torch.cat([read(f"{name}.bias", rows) for name, rows in names])

        def layer(prefix: str) -> Layer:
            attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
            q, kv = heads * size, kv_heads * size
            return Layer(
                read(f"{prefix}.input_layernorm.weight", hidden),
                projection(attention, hidden, config.attention_bias, q=q, k=kv, v=kv),
                projection(attention, q, config.attention_bias, o=hidden),
                read(f"{prefix}.post_attention_layernorm.weight", hidden),
                projection(mlp, hidden, config.mlp_bias, gate=inner, up=inner),
                projection(mlp, inner, config.mlp_bias, down=hidden),
            )

        self.embedding = read("model.embed_tokens.weight", config.vocab_size, hidden)
        self.layers = [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)]
        self.norm = read("model.norm.weight", hidden)
        self.head = self.embedding
        if not config.tie_word_embeddings:
            self.head = read("lm_head.weight", config.vocab_size, hidden)
        self.cos_sin = rotary_table(config, context).to(device)

    def forward(self, batch: Batch, cache: PagedCache) -> Tensor:
        """Cache the batch's keys and values, and return each sequence's next-token logits."""
        eps = self.config.rms_norm_eps
        x = embedding(batch.tokens, self.embedding)
        residual = torch.zeros_like(x)
        for layer, (keys, values) in zip(self.layers, cache.layers, strict=True):
            x = kernels.add_rms_norm(x, residual, layer.attention_norm, eps)
            x = _project(self._attend(_project(x, *layer.qkv), batch, keys, values), *layer.output)
            x = kernels.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = _project(kernels.silu_and_mul(_project(x, *layer.gate_up)), *layer.down)
        last = batch.last_tokens
        return _project(kernels.add_rms_norm(x[last], residual[last], self.norm, eps), self.head)

    def _attend(self, qkv: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> Tensor:
        heads, kv_heads = self.config.num_attention_heads, self.config.kv_heads
        q, k, v = qkv.unflatten(1, (-1, self.config.head_size)).split(
            (heads, kv_heads, kv_heads), 1
        )
        kernels.rotary(q, k, batch.positions, self.cos_sin)
        kernels.write_kv(k, v, keys, values, batch.slots)
        parts = [_attend_to_prompt(q[rows], k[rows], v[rows]) for rows in batch.prompts]
        if batch.decoding:
            q = q[: batch.decoding]
            parts.insert(
                0, kernels.paged_attention(q, keys, values, batch.page_table, batch.lengths)
            )
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(x) == 1 and bias is None and x.is_cpu:  # OpenBLAS is twice as fast when told so.
        return torch.mv(weight, x[0])[None]
    return linear(x, weight, bias)


def _attend_to_prompt(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # With enable_gqa, some of torch's back ends would give way to one that needs quadratic memory.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
    return scaled_dot_product_attention(*by_head, is_causal=True)[0].transpose(0, 1)


def rotary_table(config: Config, positions: int) -> Tensor:
    """Return each position's cosines and sines, in float32 as the model saw them in training."""
    rope = config.rope_parameters or config.rope_scaling or Rope()
    exponents = torch.arange(0, config.head_size, 2).float() / config.head_size
    speeds = 1.0 / (rope.rope_theta or config.rope_theta) ** exponents
    kind = rope.rope_type or rope.type
    if kind == "linear":
        speeds = speeds / rope.factor
    elif kind == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
        turns = speeds * rope.original_max_position_embeddings / math.tau
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        speeds = torch.lerp(speeds / rope.factor, speeds, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(positions).float(), speeds)
    return torch.cat((angles.cos(), angles.sin()), 1)
