"""A config.json in the terms of llama.cpp."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from . import InputError

Floats = NDArray[np.float32]

# model_type to llama.cpp's architecture.
_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "smollm3": "smollm3",
    "granite": "granite",
    "olmo2": "olmo2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_ROTATES_NEIGHBOURS = ("llama", "smollm3", "granite")  # transformers pairs a head's halves in all of them.
_GEMMA_PERIOD, _SMOLLM3_PERIOD = 6, 4  # Every so many layers, one has no window, or no rotation.


class Model:
    """Raises InputError for a model that llama.cpp would not compute as transformers does."""

    word_cutter: str | None = None  # llama.cpp's name for it, where the family decides and not tokenizer.json.

    def __init__(self, file: Path, config: dict[str, Any]) -> None:
        self._file, self._config = file, config
        self.architecture = _ARCHITECTURES.get(config["model_type"], "")
        self._require(self.architecture, f"the family {config['model_type']}, only of {', '.join(_ARCHITECTURES)}")
        self._layers: int = config["num_hidden_layers"]
        self._heads: int = config["num_attention_heads"]
        self._head: int = config.get("head_dim") or config["hidden_size"] // self._heads
        base = config.get("rope_theta", 1e6 if config["model_type"] == "mixtral" else 1e4)
        self._rope = self._rope_of("full_attention", base, config.get("rope_scaling"))
        self._rotated = self._head
        self._check()
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(architecture, self._layers)

    def _require(self, holds: object, what: str) -> None:
        if not holds:
            raise InputError(
                f"{self._file}: shardfit writes no GGUF of {what}. Export without gguf, and try llama.cpp's "
                "convert_hf_to_gguf.py on the result."
            )

    def _rope_of(self, layer_type: str, base: float, scaling: dict[str, Any] | None) -> dict[str, Any]:
        given = self._config.get("rope_parameters") or scaling or {}
        given = given.get(layer_type, given)
        return {"rope_theta": base, "rope_type": given.get("type", "default"), **given}

    def _check(self) -> None:
        config, layers = self._config, range(1, self._layers + 1)
        kind = self._rope["rope_type"]
        self._require(kind in ("default", "linear", "llama3", "yarn"), f"a model with the rope_type {kind}")
        usual_yarn = {"rope_theta", "rope_type", "type", "factor", "original_max_position_embeddings"}
        self._require(kind != "yarn" or set(self._rope) <= usual_yarn, "a model with these settings of YaRN")
        self._require(not config.get("use_sliding_window"), "a model with use_sliding_window")
        self._require(not config.get("final_logit_softcapping"), "a model with final_logit_softcapping")
        self._require(config.get("hidden_act", "silu") == "silu" or self.architecture == "gemma3", "this hidden_act")
        if self.architecture == "qwen3moe":
            self._require(config.get("norm_topk_prob"), "a model without norm_topk_prob")
            all_sparse = not config.get("mlp_only_layers") and config.get("decoder_sparse_step", 1) == 1
            self._require(all_sparse, "a model with dense layers among those with experts")
        if self.architecture == "smollm3":
            usual = [int(layer % _SMOLLM3_PERIOD != 0) for layer in layers]
            self._require(config.get("no_rope_layers", usual) == usual, "a model with these no_rope_layers")
        if self.architecture == "gemma3":
            period = config.get("sliding_window_pattern", _GEMMA_PERIOD)
            kinds = config.get("layer_types") or ["sliding" if layer % period else "full" for layer in layers]
            usual = [layer % _GEMMA_PERIOD != 0 for layer in layers]
            self._require([kind.startswith("sliding") for kind in kinds] == usual, "a model with these layer_types")
            scalar = config["hidden_size"] // self._heads if self._layers == 62 else self._head  # The first is 27B's.
            self._require(config.get("query_pre_attn_scalar", 256) == scalar, "this query_pre_attn_scalar")

    def write(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self._config, self._rope
        context = config["max_position_embeddings"]
        if config["model_type"] in ("mistral", "mixtral"):  # llama.cpp has no window here, so is right only within one.
            context = min(context, config.get("sliding_window") or context)
        writer.add_context_length(context)
        writer.add_block_count(self._layers)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config.get("intermediate_size") or config["moe_intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(config.get("num_key_value_heads") or self._heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._rotated)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", context))
        if self.architecture == "gemma3":
            local = self._rope_of("sliding_attention", config.get("rope_local_base_freq", 1e4), None)
            writer.add_sliding_window(config["sliding_window"])
            writer.add_rope_freq_base_swa(local["rope_theta"])
        if config["model_type"] in ("mixtral", "qwen3_moe", "qwen3_5_moe_text"):
            writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
            writer.add_expert_used_count(config["num_experts_per_tok"])
        if self.architecture in ("qwen3moe", "qwen35moe"):
            writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        if self.architecture == "granite":
            writer.add_attention_scale(config.get("attention_multiplier", 1.0))
            writer.add_embedding_scale(config.get("embedding_multiplier", 1.0))
            writer.add_residual_scale(config.get("residual_multiplier", 1.0))
            writer.add_logit_scale(config.get("logits_scaling", 1.0))

    def name_of(self, tensor: str) -> str | None:
        """None for one that llama.cpp has no use for."""
        name: str = self._names.get_name(tensor, try_suffixes=(".weight", ".bias"))
        self._require(name, f"a model with the tensor {tensor}")
        return name

    def row_order(self, name: str, rows: int) -> NDArray[np.int64]:
        """For each row of llama.cpp's tensor, the stored one."""
        order = np.arange(rows)
        if self.architecture in _ROTATES_NEIGHBOURS and (".attn_q." in name or ".attn_k." in name):
            return order.reshape(-1, 2, self._head // 2).swapaxes(1, 2).reshape(rows)
        return order

    def adjusted(self, name: str, rows: Floats) -> Floats:
        """Gemma's norms multiply by one plus their weight, and llama.cpp expects that sum."""
        return rows + np.float32(1) if self.architecture == "gemma3" and name.endswith("norm.weight") else rows

    def made_tensors(self) -> dict[str, Floats]:
        """Llama 3's scaling is stored as a divisor for each frequency."""
        rope = self._rope
        if rope["rope_type"] != "llama3":
            return {}
        wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, self._head, 2) / self._head)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
        return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}
