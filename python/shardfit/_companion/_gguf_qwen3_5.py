"""The text model of Qwen3.5, dense or with experts, in the terms of llama.cpp."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ._gguf_models import Floats, Model


class DeltaNetModel(Model):
    word_cutter = "qwen35"  # transformers also overrules the file.

    def __init__(self, file: Path, config: dict[str, Any]) -> None:
        super().__init__(file, config)
        share = self._rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
        self._rotated = int(self._head * share)
        self._key_heads: int = config["linear_num_key_heads"]
        self._value_heads: int = config["linear_num_value_heads"]
        self._width: int = config["linear_value_head_dim"]
        self._require(config["linear_key_head_dim"] == self._width, "a DeltaNet whose keys and values differ in width")
        self._require(not config.get("attention_bias"), "this family with attention_bias")

        kinds = config.get("layer_types") or []
        first = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
        self._period: int = first or config.get("full_attention_interval", 4)
        usual = ["linear_attention" if (layer + 1) % self._period else "full_attention" for layer in range(len(kinds))]
        self._require(kinds == usual, "a model with these layer_types")

    def write(self, writer: gguf.GGUFWriter) -> None:
        super().write(writer)
        writer.add_full_attention_interval(self._period)
        writer.add_ssm_conv_kernel(self._config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(self._width)
        writer.add_ssm_group_count(self._key_heads)
        writer.add_ssm_time_step_rank(self._value_heads)
        writer.add_ssm_inner_size(self._value_heads * self._width)
        # The frequencies take turns among three positions, which are equal on text. A fourth would be left at 0.
        writer.add_rope_dimension_sections([(self._rotated // 2 + turn) // 3 for turn in (2, 1, 0)] + [0])
        if self.architecture == "qwen35moe":
            writer.add_expert_shared_feed_forward_length(self._config["shared_expert_intermediate_size"])

    def name_of(self, tensor: str) -> str | None:
        if tensor.startswith(("model.visual.", "mtp.")):
            return None
        return super().name_of(tensor.replace("language_model.", "").replace(".dt_bias", ".dt_proj.bias"))

    def _tiled(self, width: int) -> NDArray[np.int64]:
        """transformers keeps the value heads of a key head together. llama.cpp goes round the key heads."""
        return np.arange(self._value_heads * width).reshape(self._key_heads, -1, width).swapaxes(0, 1).ravel()

    def row_order(self, name: str, rows: int) -> NDArray[np.int64]:
        kind = name.split(".")[2] if name.startswith("blk.") else ""
        if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return self._tiled(1)
        if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # The values follow any queries and keys.
            first = rows - self._value_heads * self._width
            return np.concatenate([np.arange(first), first + self._tiled(self._width)])
        return np.arange(rows)

    def adjusted(self, name: str, rows: Floats) -> Floats:
        if name.endswith(".ssm_a"):  # Stored as the logarithm of its negative.
            return -np.exp(rows)
        if name.endswith(".ssm_out.weight"):
            return rows[:, self._tiled(self._width)]
        adds_one = name.endswith("norm.weight") and ".ssm_norm." not in name
        return rows + np.float32(1) if adds_one else rows
