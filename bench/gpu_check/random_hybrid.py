"""Random models of Qwen3.5's shapes, and their loss in plain torch, with the delta rule a token at a time."""

from dataclasses import dataclass

import torch
from random_qwen import ROPE_BASE, Shape
from torch.nn import functional
from torch_loop import Weights

TAPS = 4
ATTENTION_INTERVAL = 4


@dataclass(frozen=True)
class Hybrid(Shape):
    head_dim: int = 256
    key_heads: int = 16
    value_heads: int = 16
    state_side: int = 128
    epsilon: float = 1e-6

    def mixer_tensors(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden, queries, values = self.hidden, self.heads * self.head_dim, self.value_heads * self.state_side
        channels = 2 * self.key_heads * self.state_side + values
        if (layer + 1) % ATTENTION_INTERVAL == 0:
            return {
                "self_attn.q_proj.weight": (2 * queries, hidden),
                **{f"self_attn.{part}_proj.weight": (self.kv_heads * self.head_dim, hidden) for part in "kv"},
                **{f"self_attn.{part}_norm.weight": (self.head_dim,) for part in "qk"},
                "self_attn.o_proj.weight": (hidden, queries),
            }
        widths = {"qkv": channels, "z": values, "b": self.value_heads, "a": self.value_heads}
        return {
            **{f"linear_attn.in_proj_{part}.weight": (width, hidden) for part, width in widths.items()},
            "linear_attn.conv1d.weight": (channels, 1, TAPS),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            "linear_attn.norm.weight": (self.state_side,),
            "linear_attn.out_proj.weight": (hidden, values),
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        tensors = {name: sizes for name, sizes in super().tensors().items() if ".self_attn." not in name}
        for layer in range(self.layers):
            tensors |= {f"model.layers.{layer}.{name}": sizes for name, sizes in self.mixer_tensors(layer).items()}
        return tensors

    def config(self) -> dict[str, object]:
        return super().config() | {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "head_dim": self.head_dim,
            "full_attention_interval": ATTENTION_INTERVAL,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.state_side,
            "linear_value_head_dim": self.state_side,
            "rms_norm_eps": self.epsilon,
        }

    def centre(self, name: str) -> float:
        """The decay is slow, so that a state outlasts a chunk. Every other norm's gain is 1 + its weight."""
        centres = {"A_log": -4.0, "conv1d.weight": 0.125, "linear_attn.norm.weight": 1.0}
        return next((centre for ending, centre in centres.items() if name.endswith(ending)), 0.0)

    def norm(self, x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, self.epsilon)

    def attention(self, x: torch.Tensor, own: Weights) -> torch.Tensor:
        half = self.head_dim // 8  # A quarter of each head turns.
        angles = (torch.arange(x.size(1))[:, None] * ROPE_BASE ** -(torch.arange(half) / half))[:, None]

        def placed(heads: torch.Tensor, part: str) -> torch.Tensor:
            low, high, rest = self.norm(heads, 1 + own[f"{part}_norm.weight"]).tensor_split([half, 2 * half], -1)
            turned = (low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin())
            return torch.cat((*turned, rest), -1).transpose(1, 2)

        q, gate = (x @ own["q_proj.weight"].T).unflatten(2, (self.heads, -1)).chunk(2, -1)
        k, v = ((x @ own[f"{part}_proj.weight"].T).unflatten(2, (self.kv_heads, -1)) for part in "kv")
        heads = functional.scaled_dot_product_attention(
            placed(q, "q"), placed(k, "k"), v.transpose(1, 2), is_causal=True, enable_gqa=True
        )
        return (heads.transpose(1, 2) * gate.sigmoid()).flatten(2) @ own["o_proj.weight"].T

    def delta_net(self, x: torch.Tensor, own: Weights) -> torch.Tensor:
        qkv, z, b, a = (x @ own[f"in_proj_{part}.weight"].T for part in ("qkv", "z", "b", "a"))
        padded = functional.pad(qkv.mT, (TAPS - 1, 0))
        qkv = functional.silu(functional.conv1d(padded, own["conv1d.weight"], groups=qkv.size(2))).mT
        q, k, v = qkv.unflatten(2, (-1, self.state_side)).tensor_split([self.key_heads, 2 * self.key_heads], 2)
        q, k = (
            (heads * (heads.square().sum(3, True) + 1e-6).rsqrt()).repeat_interleave(v.size(2) // self.key_heads, 2)
            for heads in (q, k)
        )
        decays = (-own["A_log"].exp() * functional.softplus(a + own["dt_bias"])).exp()
        state, reads = x.new_zeros(()), []
        tokens = (q[..., None], k[..., None], v[..., None, :], b.sigmoid()[..., None, None], decays[..., None, None])
        for query, key, value, beta, decay in zip(*(each.unbind(1) for each in tokens), strict=True):
            state = state * decay
            state = state + key * (beta * (value - (state * key).sum(2, True)))
            reads.append((state * query).sum(2))
        normed = self.norm(torch.stack(reads, 1) / self.state_side**0.5, own["norm.weight"])
        return (normed.flatten(2) * functional.silu(z)) @ own["out_proj.weight"].T

    def loss(self, weights: Weights, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The mean over the labelled tokens. Rows are padded on the right."""

        def under(prefix: str, among: Weights) -> Weights:
            return {name.removeprefix(prefix): weight for name, weight in among.items() if name.startswith(prefix)}

        x = functional.embedding(ids, weights["model.embed_tokens.weight"])
        for own in (under(f"model.layers.{layer}.", weights) for layer in range(self.layers)):
            normed = self.norm(x, 1 + own["input_layernorm.weight"])
            recurrent = under("linear_attn.", own)
            x = x + (
                self.delta_net(normed, recurrent) if recurrent else self.attention(normed, under("self_attn.", own))
            )
            normed = self.norm(x, 1 + own["post_attention_layernorm.weight"])
            gated = functional.silu(normed @ own["mlp.gate_proj.weight"].T) * (normed @ own["mlp.up_proj.weight"].T)
            x = x + gated @ own["mlp.down_proj.weight"].T
        head = weights["model.embed_tokens.weight" if self.tied else "lm_head.weight"]
        logits = self.norm(x, 1 + weights["model.norm.weight"]) @ head.T
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


SHAPES = {
    "Qwen3.5-2B": Hybrid(2048, 6144, 24, 8, 2, 248320, tied=True),
    # With a smaller epsilon, the norm of a head that reads next to nothing magnifies rounding.
    "tiny": Hybrid(128, 344, 4, 2, 1, 1501, tied=True, key_heads=1, value_heads=2, state_side=72, epsilon=1e-2),
}
