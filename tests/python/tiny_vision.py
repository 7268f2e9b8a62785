"""Tiny random models that read images, with their tokenizers and processors, and pictures that none of them resizes."""

import functools
import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

import tiny

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3")
TEMPLATES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen2_vl"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "qwen3_vl_nothink"),
    "qwen3_5": "qwen3_5_nothink",
    "gemma3": "gemma3",
}
QWEN_MARKS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
GEMMA_MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA_SIDE = 112  # 8 x 8 patches, pooled to 4 x 4 tokens.


def token_side(family):
    """In pixels."""
    return 32 if family.startswith("qwen3") else 28


def _rotary(theta=100.0, **keys):
    """With a small theta every frequency turns within a short row."""
    return {"rope_type": "default", "rope_theta": theta, **keys}


def _text_keys(family):
    keys = {"vocab_size": tiny.VOCABULARY, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3}
    keys |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    keys |= {"bos_token_id": 3, "eos_token_id": 0, "pad_token_id": 0}
    if family.startswith("qwen2"):
        return keys | {"rope_parameters": _rotary(mrope_section=[2, 3, 3])}
    if family == "gemma3":  # The window is shorter than an image.
        rotaries = {"sliding_attention": _rotary(), "full_attention": _rotary(1000.0)}
        return keys | {"head_dim": 16, "sliding_window": 11, "sliding_window_pattern": 2, "rope_parameters": rotaries}
    if family == "qwen3_5":
        keys |= {"head_dim": 64, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
        keys |= {"rms_norm_eps": 1e-2}  # With less, the norm of a head that reads next to nothing magnifies rounding.
        rotary = _rotary(partial_rotary_factor=0.25, mrope_section=[3, 3, 2])
        return keys | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rope_parameters": rotary}
    keys |= {"head_dim": 32, "rope_parameters": _rotary(mrope_section=[7, 5, 4])}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
    return keys | (experts if family == "qwen3_vl_moe" else {})


def _vision_keys(family, depth):
    if family == "qwen2_vl":
        return {"depth": depth, "embed_dim": 32, "mlp_ratio": 2, "num_heads": 2, "hidden_size": 48}
    keys = {"hidden_size": 32, "intermediate_size": 44}
    if family == "gemma3":
        keys |= {"num_hidden_layers": depth, "num_attention_heads": 2, "vision_use_head": False}
        return keys | {"image_size": GEMMA_SIDE, "patch_size": 14}
    keys |= {"depth": depth, "num_heads": 2, "out_hidden_size": 48}
    if family == "qwen2_5_vl":
        return keys | {"window_size": 56, "fullatt_block_indexes": [1]}
    return (
        keys | {"num_position_embeddings": 25} | ({} if family == "qwen3_5" else {"deepstack_visual_indexes": [0, 1]})
    )


@functools.cache
def _plain_tokenizer():
    return tiny._make_tokenizer().backend_tokenizer.to_str()


def _chat_template(family):
    gemma = family == "gemma3"
    image = "<start_of_image>" if gemma else "<|vision_start|><|image_pad|><|vision_end|>"
    start, end = ("<start_of_turn>", "<end_of_turn>") if gemma else ("<|im_start|>", "<|im_end|>")
    answerer = "model" if gemma else "assistant"
    return (
        f"{{% for m in messages %}}{start}{{{{ m.role.replace('assistant', '{answerer}') + '\\n' }}}}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
        f"{{{{ '{end}\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ '{start}{answerer}\\n' }}}}{{% endif %}}"
    )


def make_tokenizer(family):
    gemma = family == "gemma3"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_plain_tokenizer()),
        bos_token="<|begin_of_text|>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=GEMMA_MARKS if gemma else QWEN_MARKS,
        chat_template=_chat_template(family),
    )
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"] if gemma else ["<think>", "</think>"], gemma)
    return tokenizer


def processor_keys(family):
    """preprocessor_config.json, in the form of the hub's."""
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if family == "gemma3":
        keys = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor", "resample": 2}
        return keys | halves | {"size": {"height": GEMMA_SIDE, "width": GEMMA_SIDE}, "image_seq_length": 16}
    area = token_side(family) ** 2
    keys = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": token_side(family) // 2, "merge_size": 2}
    keys |= {"temporal_patch_size": 2, "min_pixels": 4 * area, "max_pixels": 4096 * area}
    if family.startswith("qwen3"):
        return keys | halves | {"processor_class": "Qwen3VLProcessor"}
    # Not CLIP's, so that it shows whether the file is read.
    keys |= {"image_mean": [0.4, 0.5, 0.0], "image_std": [0.3, 0.25, 0.5]}
    return keys | {"processor_class": "Qwen2VLProcessor" if family == "qwen2_vl" else "Qwen2_5_VLProcessor"}


@torch.no_grad()
def _randomize(model):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, -1, len(weight)))
        elif weight.ndim == 1:  # Around the value that the family starts from.
            weight.add_(0.2 * torch.randn_like(weight))
        else:
            weight.normal_(0, (weight.shape[-1] if "experts" in name else weight[0].numel()) ** -0.5)


def _store_as_on_the_hub(family, folder):
    if family.startswith("qwen2"):
        config = json.loads((folder / "config.json").read_text())
        text = config.pop("text_config")
        rotary = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
        flat = text | config | {"rope_theta": rotary["rope_theta"], "rope_scaling": scaling}
        (folder / "config.json").write_text(json.dumps(flat, indent=1))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if family == "qwen3_vl_moe":
        tensors = {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}
    if family == "gemma3":
        old = "vision_tower.vision_model."
        tensors = {name if old in name else name.replace("vision_tower.", old): t for name, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def make(family, folder, depth=3, **text_keys):
    """Saves the model in fp32, and returns `folder`. `depth` is the tower's."""
    tokenizer = make_tokenizer(family)
    marks, ending = (GEMMA_MARKS, "index") if family == "gemma3" else (QWEN_MARKS, "id")
    outer = {f"{key}_{ending}": tokenizer.convert_tokens_to_ids(token) for key, token in marks.items()}
    outer |= {"mm_tokens_per_image": 16} if family == "gemma3" else {}
    tied = {"tie_word_embeddings": family in ("qwen3_vl", "gemma3")}
    text = _text_keys(family) | tied | text_keys
    config = AutoConfig.for_model(family, text_config=text, vision_config=_vision_keys(family, depth), **outer, **tied)
    torch.manual_seed(7)
    model = AutoModelForImageTextToText.from_config(config)
    _randomize(model)
    model.save_pretrained(folder)
    _store_as_on_the_hub(family, folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor_keys(family)))
    if family == "gemma3":
        (folder / "processor_config.json").write_text('{"image_seq_length": 16, "processor_class": "Gemma3Processor"}')
    return folder


def load(folder):
    """In fp32. The folder must hold exactly the weights that transformers expects."""
    model, info = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def save_noise(family, file, rows, columns, seed=0):
    """A picture of that many tokens on each side. Gemma's all have one size."""
    size = (GEMMA_SIDE,) * 2 if family == "gemma3" else (rows * token_side(family), columns * token_side(family))
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)).save(file)
    return file
