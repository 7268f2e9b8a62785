"""The part on families that scale, norm, rotate or gate otherwise than Qwen. The reference is shardfit in fp32 on the
CPU, which the tests hold against each family's own code."""

from dataclasses import dataclass, field

from engine_parts import ENGINE_SETUPS, compare_setups, write_inputs
from random_qwen import Shape
from training import Bench

SETUPS = ("fp32, stage 0", "fp16, stage 3")  # Any card has fp16, and it leaves an error less room than bf16.


@dataclass(frozen=True)
class Variant(Shape):
    keys: dict[str, object] = field(default_factory=dict)  # Of config.json.
    norms_after: bool = False  # As in OLMo, which also norms q and k across their heads.

    def tensors(self) -> dict[str, tuple[int, ...]]:
        tensors = {name: sizes for name, sizes in super().tensors().items() if not name.endswith(".bias")}
        for layer in (f"model.layers.{index}." for index in range(self.layers * self.norms_after)):
            tensors[f"{layer}post_feedforward_layernorm.weight"] = tensors.pop(f"{layer}input_layernorm.weight")
            for part in "qk":
                tensors[f"{layer}self_attn.{part}_norm.weight"] = tensors[f"{layer}self_attn.{part}_proj.weight"][:1]
        return tensors

    def config(self) -> dict[str, object]:
        common = {key: value for key, value in super().config().items() if key != "architectures"}
        return common | {"head_dim": self.hidden // self.heads, "pad_token_id": None} | self.keys


@dataclass(frozen=True)
class SharedMixture(Shape):
    """Qwen2-MoE, whose shared expert has a gate. `mlp` is the width of each."""

    experts: int = 6

    def tensors(self) -> dict[str, tuple[int, ...]]:
        tensors = {name.replace(".mlp.", ".mlp.shared_expert."): sizes for name, sizes in super().tensors().items()}
        for mlp in (f"model.layers.{index}.mlp." for index in range(self.layers)):
            tensors[f"{mlp}shared_expert_gate.weight"] = (1, self.hidden)
            tensors[f"{mlp}gate.weight"] = (self.experts, self.hidden)
            tensors[f"{mlp}experts.gate_up_proj"] = (self.experts, 2 * self.mlp, self.hidden)
            tensors[f"{mlp}experts.down_proj"] = (self.experts, self.hidden, self.mlp)
        return tensors

    def config(self) -> dict[str, object]:
        return super().config() | {
            "architectures": ["Qwen2MoeForCausalLM"],
            "model_type": "qwen2_moe",
            "num_experts": self.experts,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": self.mlp,
            "shared_expert_intermediate_size": self.mlp,
        }


def tiny(model_type: str, norms_after: bool = False, **keys: object) -> Variant:
    return Variant(128, 344, 4, 4, 2, 1501, True, {"model_type": model_type, **keys}, norms_after)


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
FAMILIES: dict[str, Shape] = {
    "SmolLM3": tiny("smollm3"),
    "Granite": tiny(
        "granite", embedding_multiplier=3, attention_multiplier=0.1, residual_multiplier=0.25, logits_scaling=2
    ),
    "OLMo 3": tiny("olmo3", norms_after=True, sliding_window=40, rope_theta=5e5, rope_scaling=YARN),
    "Ministral 3": tiny("ministral3", rope_parameters=YARN | {"llama_4_scaling_beta": 0.5}),
    "ERNIE 4.5": tiny("ernie4_5"),
    "Gemma": tiny("gemma", hidden_act="gelu"),
    "MiniCPM 4": tiny("minicpm", scale_emb=3, scale_depth=1.4, dim_model_base=64),
    "Qwen2-MoE": SharedMixture(128, 72, 2, 4, 2, 1501, tied=False),
}


def families(bench: Bench) -> None:
    for family, shape in FAMILIES.items():
        write_inputs(bench, shape)
        compare_setups(bench, {f"{family}, {name}": ENGINE_SETUPS[name] for name in SETUPS}, None)
