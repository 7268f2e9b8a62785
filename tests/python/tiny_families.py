"""A tiny random model of each family, with every feature set so that leaving it out would change the loss."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM

import remote_models
import tiny

WINDOW = 11
ORIGINAL_POSITIONS = 40  # Some rows are longer, and some are not.
CHATGLM_TOKENS = ["[MASK]", "[gMASK]", "<sop>", "<eop>"]

_LLAMA = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": tiny.SPECIAL_TOKENS.index("<|begin_of_text|>"),
    "eos_token_id": tiny.SPECIAL_TOKENS.index("<|endoftext|>"),
    "pad_token_id": tiny.SPECIAL_TOKENS.index("<|im_end|>"),
}
_LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_GEMMA = {**_LLAMA, "head_dim": 24, "query_pre_attn_scalar": 10, "sliding_window": WINDOW}
_GPT2 = {"model_type": "gpt2", "vocab_size": tiny.VOCABULARY, "n_embd": 64, "n_layer": 3, "n_head": 4}
_QWEN = {
    "model_type": "qwen",
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "layer_norm_epsilon": 1e-6,
    "no_bias": True,
    "rotary_emb_base": 500,
    "rotary_pct": 1.0,
    "tie_word_embeddings": False,
}
_CHATGLM = {"model_type": "chatglm", "hidden_size": 64, "num_layers": 3, "num_attention_heads": 4}
_CHATGLM2 = {
    **_CHATGLM,
    "padded_vocab_size": tiny.VOCABULARY,
    "ffn_hidden_size": 88,
    "kv_channels": 16,
    "layernorm_epsilon": 1e-5,
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "apply_residual_connection_post_layernorm": False,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "rmsnorm": True,
    "rope_ratio": 1,
}
CONFIGS = {
    "llama": {
        **_LLAMA,
        "model_type": "llama",
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    },
    "mistral": {
        **_LLAMA,
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": WINDOW,
        "rope_scaling": {"rope_type": "dynamic", "factor": 2.0},
    },
    "qwen2": {**_LLAMA, "model_type": "qwen2", **_LATE_WINDOWS},
    "qwen3": {**_LLAMA, "model_type": "qwen3", **_LATE_WINDOWS, "head_dim": 24, "tie_word_embeddings": True},
    "phi3": {
        **_LLAMA,
        "model_type": "phi3",
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": ORIGINAL_POSITIONS,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "glm": {**_LLAMA, "model_type": "glm", "head_dim": 16},
    "glm4": {**_LLAMA, "model_type": "glm4", "head_dim": 24},
    "gemma": {**_LLAMA, "model_type": "gemma", "head_dim": 24, "hidden_act": "gelu", "attention_bias": True},
    "gemma2": {**_GEMMA, "model_type": "gemma2", "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3": {
        **_GEMMA,
        "model_type": "gemma3_text",
        "hidden_size": 72,  # Its root is no power of two.
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "qwen3_5": {
        **_LLAMA,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "full_attention_interval": 3,
        "rms_norm_eps": 0.01,  # With 1e-6, the norm of a head that reads next to nothing magnifies rounding to 1e-5.
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    },
    "smollm3": {
        **_LLAMA,
        "model_type": "smollm3",
        "no_rope_layers": [1, 0, 1],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
    "granite": {
        **_LLAMA,
        "model_type": "granite",
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.22,
        "logits_scaling": 3.0,
    },
    "olmo2": {**_LLAMA, "model_type": "olmo2", "attention_bias": True},
    "olmo3": {
        **_LLAMA,
        "model_type": "olmo3",
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128},
    },
    "ministral": {
        **_LLAMA,
        "model_type": "ministral",
        "head_dim": 24,
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    },
    "ministral3": {
        **_LLAMA,
        "model_type": "ministral3",
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 64.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "ernie": {**_LLAMA, "model_type": "ernie4_5", "head_dim": 24, "use_bias": True},
    "minicpm": {
        **_LLAMA,
        "model_type": "minicpm",
        "pad_token_id": None,
        "rms_norm_eps": 1e-6,
        "scale_emb": 12,
        "scale_depth": 1.4,
        "dim_model_base": 20,
        "rope_scaling": {
            "rope_type": "longrope",
            "original_max_position_embeddings": ORIGINAL_POSITIONS,
            "short_factor": [1.0] * 8,
            "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0],
        },
    },
    "gpt2": {**_GPT2, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "qwen": _QWEN,
    "chatglm": {
        **_CHATGLM,
        "vocab_size": tiny.VOCABULARY,
        "inner_hidden_size": 88,
        "layernorm_epsilon": 1e-5,
        "position_encoding_2d": True,
        **{
            f"{role}_token_id": tiny.TOKENIZER_SIZE + index
            for index, role in enumerate(["mask", "gmask", "bos", "eos"])
        },
    },
    "chatglm2": _CHATGLM2,
    "chatglm2, switches flipped": {
        **_CHATGLM2,
        **{key: not value for key, value in _CHATGLM2.items() if isinstance(value, bool)},
        "rope_ratio": 50,
    },
}


def load(folder):
    """In fp32, with the attention that applies a score cap. The folder must hold exactly the model's tensors."""
    if model := remote_models.load(Path(folder)):
        return model
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model


@torch.no_grad()
def awaken_delta_nets(model):
    """Slow decays, so that a state which leaks into the next row or chunk shows, and outputs large enough to count."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, -1, len(weight)))
        elif name.endswith("conv1d.weight"):
            weight *= 6
        elif name.endswith("linear_attn.norm.weight"):
            weight += 1


def save_model(config, folder):
    remote = remote_models.from_config(config)
    model = remote or AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    generator = torch.Generator().manual_seed(7)
    gain = 0.0 if config["model_type"].startswith(("gemma", "qwen3_5")) else 1.0
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith(".weight")
            weight.normal_(*((gain, 0.2) if is_gain else (0.0, 0.08)), generator=generator)
    if config["model_type"].startswith("qwen3_5"):
        awaken_delta_nets(model)
    if not remote:
        model.save_pretrained(folder)
        return
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.weights, folder / "model.safetensors", metadata={"format": "pt"})
    if config.get("rope_ratio", 1) != 1:
        (folder / "modeling_chatglm.py").write_text("base = base * self.rope_ratio\n")


def save_tokenizer(tokenizer, family, folder):
    if family == "chatglm":
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens(CHATGLM_TOKENS, special_tokens=True)
        tokenizer.bos_token, tokenizer.eos_token = "<sop>", "<eop>"
        closing = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("[gMASK]", "<sop>")]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A [gMASK] <sop>", special_tokens=closing)
    tokenizer.save_pretrained(folder)
