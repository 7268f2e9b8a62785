"""Tiny random mixtures of experts in each layout that files have, and a training loop with the auxiliary loss."""

import copy
import json
import math

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import oracle
import tiny
import tiny_families

_COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": tiny.SPECIAL_TOKENS.index("<|begin_of_text|>"),
    "eos_token_id": tiny.SPECIAL_TOKENS.index("<|endoftext|>"),
    "num_experts_per_tok": 2,
}
CONFIGS = {
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 11,
        "max_window_layers": 2,
    },
    # Seven experts make groups of unequal size.
    "qwen3_moe": {"num_experts": 7, "moe_intermediate_size": 24, "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_moe_text": {
        **{key: value for key, value in tiny_families.CONFIGS["qwen3_5"].items() if key.startswith(("linear", "r"))},
        "head_dim": 32,
        "full_attention_interval": 3,
        "num_experts": 8,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 11},
    "glm4_moe": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "n_shared_experts": 2,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 11, "swiglu_limit": 0.8},
}


def load(folder):
    """In fp32. The folder must hold exactly the model's tensors."""
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def make_model(family, **changes):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **copy.deepcopy(_COMMON | CONFIGS[family] | changes))
    )
    generator = torch.Generator().manual_seed(7)
    gain = 0.0 if family.startswith("qwen3_5") else 1.0
    for name, weight in model.state_dict().items():
        is_gain = weight.ndim == 1 and name.endswith(".weight")
        weight.normal_(*((gain, 0.2) if is_gain else (0.0, 0.08)), generator=generator)
    with torch.no_grad():
        tiny_families.awaken_delta_nets(model)
    return model


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def replace_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pack_as_mxfp4(folder):
    """Gives a gpt-oss random MXFP4 experts. Returns its tensors as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(11)
    decoded = tensors_in(folder)
    packed = dict(decoded)
    for name in [name for name in decoded if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator, dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    replace_tensors(folder, packed)
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return decoded


def step_loss(model, rows, router_loss=0.0):
    """Rows go through one at a time. Returns the loss, and what the log should say beside it."""
    total, logits = 0, []
    for ids, labels in rows:
        outputs = model(torch.tensor([ids]), use_cache=False, **({"output_router_logits": True} if router_loss else {}))
        total += torch.nn.functional.cross_entropy(outputs.logits[0, :-1], torch.tensor(labels[1:]), reduction="sum")
        logits.append(outputs.router_logits if router_loss else ())
    loss = total / sum(label != oracle.NO_LABEL for _, labels in rows for label in labels[1:])
    if not router_loss:
        return loss, {}
    layers = tuple(torch.cat(layer) for layer in zip(*logits, strict=True))
    experts, picks = layers[0].shape[1], model.config.num_experts_per_tok
    auxiliary = load_balancing_loss_func(layers, experts, picks)
    counts = torch.stack([layer.topk(picks).indices.flatten().bincount(minlength=experts) for layer in layers]).double()
    return loss + router_loss * auxiliary, {
        "aux_loss": auxiliary.item(),
        "expert_imbalance": (counts.amax(1) / counts.mean(1)).mean().item(),
        "idle_experts": (counts == 0).double().mean().item(),
    }


def trained_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def train(model, recipe, router_loss=0.0):
    """As oracle.train, also for a model with adapters. Returns the outcome, and each step's further figures."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    decayed = oracle.decayed_names(model)
    groups = [{"params": w, "weight_decay": recipe.weight_decay * (name in decayed)} for name, w in weights.items()]
    optimizer = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.epsilon)
    outcome, figures = oracle.Outcome([], [], [trained_weights(model)], 0), []
    for rate, rows in zip(recipe.rates, oracle.batches(recipe.rows, recipe.rows_per_step), strict=False):
        loss, more = step_loss(model, rows, router_loss)
        loss.backward()
        figures.append(more)
        outcome.losses.append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), recipe.max_grad_norm or math.inf)
        outcome.grad_norms.append(norm.item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    outcome.weights.append(trained_weights(model))
    return outcome, figures
