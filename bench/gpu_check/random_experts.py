"""Random models of Qwen3-MoE's shapes, and their loss in plain torch, where every expert sees every token."""

from dataclasses import dataclass

import torch
from random_qwen import NORM_EPSILON, ROPE_BASE, Shape
from torch.nn import functional
from torch_loop import Weights


@dataclass(frozen=True)
class Mixture(Shape):
    """`mlp` is an expert's width."""

    head_dim: int = 128
    experts: int = 128
    picks: int = 8

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, queries = self.hidden, self.heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj.weight": (queries, hidden),
            **{f"self_attn.{part}_proj.weight": (self.kv_heads * self.head_dim, hidden) for part in "kv"},
            **{f"self_attn.{part}_norm.weight": (self.head_dim,) for part in "qk"},
            "self_attn.o_proj.weight": (hidden, queries),
            "mlp.gate.weight": (self.experts, hidden),
            "mlp.experts.gate_up_proj": (self.experts, 2 * self.mlp, hidden),
            "mlp.experts.down_proj": (self.experts, hidden, self.mlp),
        }
        common = {name: sizes for name, sizes in super().tensors().items() if "_proj" not in name}
        return common | {f"model.layers.{i}.{name}": sizes for i in range(self.layers) for name, sizes in layer.items()}

    def config(self) -> dict[str, object]:
        return super().config() | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": self.head_dim,
            "num_experts": self.experts,
            "num_experts_per_tok": self.picks,
            "moe_intermediate_size": self.mlp,
            "norm_topk_prob": True,
        }

    def layer(self, x: torch.Tensor, weights: Weights, prefix: str) -> torch.Tensor:
        def norm(values: torch.Tensor, name: str) -> torch.Tensor:
            return functional.rms_norm(values, values.shape[-1:], weights[f"{prefix}{name}.weight"], NORM_EPSILON)

        def linear(values: torch.Tensor, name: str) -> torch.Tensor:
            return values @ weights[f"{prefix}{name}.weight"].T

        def rotate(heads: torch.Tensor) -> torch.Tensor:
            frequencies = ROPE_BASE ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
            angles = (torch.arange(x.size(1))[:, None] * frequencies).repeat(1, 2)
            low, high = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat((-high, low), -1) * angles.sin()

        normed = norm(x, "input_layernorm")
        q, k, v = (
            linear(normed, f"self_attn.{p}_proj").unflatten(2, (-1, self.head_dim)).transpose(1, 2) for p in "qkv"
        )
        q, k = rotate(norm(q, "self_attn.q_norm")), rotate(norm(k, "self_attn.k_norm"))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(heads.transpose(1, 2).flatten(2), "self_attn.o_proj")

        normed = norm(x, "post_attention_layernorm")
        logits = linear(normed, "mlp.gate")
        best = logits.topk(self.picks)
        shares = torch.zeros_like(logits).scatter(2, best.indices, best.values.softmax(2))
        gate, up = torch.einsum("rth,eih->rtei", normed, weights[f"{prefix}mlp.experts.gate_up_proj"]).chunk(2, 3)
        weighed = functional.silu(gate) * up * shares[..., None]
        return x + torch.einsum("rtei,ehi->rth", weighed, weights[f"{prefix}mlp.experts.down_proj"])

    def loss(self, weights: Weights, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The mean over the labelled tokens. Rows are padded on the right."""
        x = functional.embedding(ids, weights["model.embed_tokens.weight"])
        for index in range(self.layers):
            x = self.layer(x, weights, f"model.layers.{index}.")
        logits = (
            functional.rms_norm(x, (self.hidden,), weights["model.norm.weight"], NORM_EPSILON)
            @ weights["lm_head.weight"].T
        )
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


SHAPES = {
    "Qwen3-30B-A3B": Mixture(2048, 768, 48, 32, 4, 151936, tied=False),
    "4 layers of Qwen3-30B-A3B": Mixture(2048, 768, 4, 32, 4, 151936, tied=False),
    "tiny": Mixture(128, 72, 2, 4, 2, 1501, tied=False, head_dim=32, experts=10, picks=3),
}
