"""The first Qwen, the ChatGLMs and MiniCPM, which transformers lacks, in plain PyTorch and with nothing of shardfit."""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch.nn import functional


def _linear(name, outputs, inputs, bias):
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


def _norm(name, width, bias=False):
    return {f"{name}.weight": (width,), **({f"{name}.bias": (width,)} if bias else {})}


def _layers(prefix, count, layer):
    return {f"{prefix}{index}.{name}": shape for index in range(count) for name, shape in layer.items()}


def _rotate(x, positions, theta, *, pairs=False, stretch=1):
    """All of x[heads, tokens, r], as r/2 complex numbers."""
    width = x.shape[-1]
    angles = positions[:, None] * theta ** (-torch.arange(0, width, 2) / width) / stretch
    real, imaginary = (x[..., 0::2], x[..., 1::2]) if pairs else x.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2) if pairs else torch.cat([turned.real, turned.imag], -1)


def _rotate_start(x, width, *args, **options):
    return torch.cat([_rotate(x[..., :width], *args, **options), x[..., width:]], -1)


def _heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(0, 1)


def _attend(q, k, v, prefix=0):
    """Causal, except that every query sees the first `prefix` keys."""
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    place = torch.arange(q.shape[1])
    seen = (place <= place[:, None]) | (place < prefix)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~seen, -math.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


class Model:
    """As much of a transformers model as oracle.py uses. A subclass gives shapes() and logits(ids)."""

    def __init__(self, config):
        self.config = SimpleNamespace(**config)
        self.weights = {name: torch.zeros(shape, requires_grad=True) for name, shape in self.shapes().items()}

    def named_parameters(self):
        return self.weights.items()

    def parameters(self):
        return self.weights.values()

    def as_module(self):
        """The weights in a tree of modules, in which a norm with a bias is torch's LayerNorm."""
        root = torch.nn.Module()
        for name, weight in self.weights.items():
            *path, last = name.split(".")
            module = root
            for depth, part in enumerate(path, 1):
                if not hasattr(module, part):
                    inside = [self.weights.get(".".join([*path[:depth], kind])) for kind in ("weight", "bias")]
                    is_layer_norm = all(tensor is not None and tensor.ndim == 1 for tensor in inside)
                    module.add_module(part, torch.nn.LayerNorm(1) if is_layer_norm else torch.nn.Module())
                module = getattr(module, part)
            module.register_parameter(last, torch.nn.Parameter(weight))
        return root

    def __call__(self, batch, use_cache):
        return SimpleNamespace(logits=torch.stack([self.logits(ids) for ids in batch]))

    def linear(self, name, x):
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x, epsilon):
        """LayerNorm where there is a bias, else RMSNorm."""
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, epsilon)
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)


class Qwen(Model):
    def shapes(self):
        c = self.config
        width, mlp, bias = c.hidden_size, c.intermediate_size // 2, not c.no_bias
        layer = _norm("ln_1", width) | _norm("ln_2", width)
        layer |= _linear("attn.c_attn", 3 * width, width, True) | _linear("attn.c_proj", width, width, bias)
        layer |= _linear("mlp.w1", mlp, width, bias) | _linear("mlp.w2", mlp, width, bias)
        layer |= _linear("mlp.c_proj", width, mlp, bias)
        outer = dict.fromkeys(["transformer.wte.weight", "lm_head.weight"], (c.vocab_size, width))
        return outer | _norm("transformer.ln_f", width) | _layers("transformer.h.", c.num_hidden_layers, layer)

    def logits(self, ids):
        c = self.config
        rotation = (int(c.kv_channels * c.rotary_pct), torch.arange(len(ids)), c.rotary_emb_base)
        x = self.weights["transformer.wte.weight"][ids]
        for layer in (f"transformer.h.{index}." for index in range(c.num_hidden_layers)):
            fused = self.linear(layer + "attn.c_attn", self.norm(layer + "ln_1", x, c.layer_norm_epsilon))
            q, k, v = (_heads(part, c.kv_channels) for part in fused.chunk(3, -1))
            mixed = _attend(_rotate_start(q, *rotation), _rotate_start(k, *rotation), v)
            x = x + self.linear(layer + "attn.c_proj", mixed)
            u = self.norm(layer + "ln_2", x, c.layer_norm_epsilon)
            gated = self.linear(layer + "mlp.w1", u) * functional.silu(self.linear(layer + "mlp.w2", u))
            x = x + self.linear(layer + "mlp.c_proj", gated)
        return self.linear("lm_head", self.norm("transformer.ln_f", x, c.layer_norm_epsilon))


class ChatGlm(Model):
    def shapes(self):
        c = self.config
        width, mlp = c.hidden_size, c.inner_hidden_size
        layer = _norm("input_layernorm", width, True) | _norm("post_attention_layernorm", width, True)
        layer |= _linear("attention.query_key_value", 3 * width, width, True)
        layer |= _linear("attention.dense", width, width, True)
        layer |= _linear("mlp.dense_h_to_4h", mlp, width, True) | _linear("mlp.dense_4h_to_h", width, mlp, True)
        outer = {"transformer.word_embeddings.weight": (c.vocab_size, width)}
        outer |= _norm("transformer.final_layernorm", width, True)
        return outer | _layers("transformer.layers.", c.num_layers, layer)

    def logits(self, ids):
        c = self.config
        start, mask = ids.tolist().index(c.bos_token_id), ids.tolist().index(c.gmask_token_id)
        place = torch.arange(len(ids))
        positions = (place.where(place < start, mask), (place - start + 1).clamp(min=0))

        def rotate(x):
            return torch.cat([_rotate(*pair, 10000) for pair in zip(x.chunk(2, -1), positions, strict=True)], -1)

        alpha = math.sqrt(56)
        embedding = self.weights["transformer.word_embeddings.weight"]
        x = embedding[ids]
        for layer in (f"transformer.layers.{index}." for index in range(c.num_layers)):
            a = self.norm(layer + "input_layernorm", x, c.layernorm_epsilon)
            fused = self.linear(layer + "attention.query_key_value", a)
            q, k, v = _heads(fused, fused.shape[-1] // c.num_attention_heads).chunk(3, -1)
            y = alpha * a + self.linear(layer + "attention.dense", _attend(rotate(q), rotate(k), v, start))
            b = self.norm(layer + "post_attention_layernorm", y, c.layernorm_epsilon)
            inner = functional.gelu(self.linear(layer + "mlp.dense_h_to_4h", b), approximate="tanh")
            x = alpha * b + self.linear(layer + "mlp.dense_4h_to_h", inner)
        return self.norm("transformer.final_layernorm", x, c.layernorm_epsilon) @ embedding.T


class ChatGlm2(Model):
    """rope_ratio multiplies theta, as in ChatGLM3 and GLM-4."""

    def groups(self):
        c = self.config
        return c.multi_query_group_num if c.multi_query_attention else c.num_attention_heads

    def shapes(self):
        c = self.config
        width, mlp, bias, centred = c.hidden_size, c.ffn_hidden_size, c.add_bias_linear, not c.rmsnorm
        fused = (c.num_attention_heads + 2 * self.groups()) * c.kv_channels
        layer = _norm("input_layernorm", width, centred) | _norm("post_attention_layernorm", width, centred)
        layer |= _linear("self_attention.query_key_value", fused, width, bias or c.add_qkv_bias)
        layer |= _linear("self_attention.dense", width, c.num_attention_heads * c.kv_channels, bias)
        layer |= _linear("mlp.dense_h_to_4h", 2 * mlp, width, bias) | _linear("mlp.dense_4h_to_h", width, mlp, bias)
        tables = ["transformer.embedding.word_embeddings.weight", "transformer.output_layer.weight"]
        outer = dict.fromkeys(tables, (c.padded_vocab_size, width))
        outer |= _norm("transformer.encoder.final_layernorm", width, centred)
        return outer | _layers("transformer.encoder.layers.", c.num_layers, layer)

    def logits(self, ids):
        c = self.config

        def rotate(x):
            return _rotate_start(x, c.kv_channels // 2, torch.arange(len(ids)), 10000 * c.rope_ratio, pairs=True)

        def residual(x, normed):
            return normed if c.apply_residual_connection_post_layernorm else x

        x = self.weights["transformer.embedding.word_embeddings.weight"][ids]
        for layer in (f"transformer.encoder.layers.{index}." for index in range(c.num_layers)):
            a = self.norm(layer + "input_layernorm", x, c.layernorm_epsilon)
            fused = self.linear(layer + "self_attention.query_key_value", a)
            if c.multi_query_attention:
                q, k, v = _heads(fused, c.kv_channels).split([c.num_attention_heads, self.groups(), self.groups()])
            else:
                q, k, v = _heads(fused, 3 * c.kv_channels).chunk(3, -1)
            x = residual(x, a) + self.linear(layer + "self_attention.dense", _attend(rotate(q), rotate(k), v))
            b = self.norm(layer + "post_attention_layernorm", x, c.layernorm_epsilon)
            gate, up = self.linear(layer + "mlp.dense_h_to_4h", b).chunk(2, -1)
            x = residual(x, b) + self.linear(layer + "mlp.dense_4h_to_h", functional.silu(gate) * up)
        x = self.norm("transformer.encoder.final_layernorm", x, c.layernorm_epsilon)
        return self.linear("transformer.output_layer", x)


class MiniCpm(Model):
    def shapes(self):
        c = self.config
        width, mlp = c.hidden_size, c.intermediate_size
        keys = width // c.num_attention_heads * c.num_key_value_heads
        layer = _norm("input_layernorm", width) | _norm("post_attention_layernorm", width)
        for name, outputs in {"q": width, "k": keys, "v": keys, "o": width}.items():
            layer |= _linear(f"self_attn.{name}_proj", outputs, width, False)
        for name, shape in {"gate": (mlp, width), "up": (mlp, width), "down": (width, mlp)}.items():
            layer |= _linear(f"mlp.{name}_proj", *shape, False)
        outer = {"model.embed_tokens.weight": (c.vocab_size, width), **_norm("model.norm", width)}
        return outer | _layers("model.layers.", c.num_hidden_layers, layer)

    def logits(self, ids):
        c, scaling = self.config, self.config.rope_scaling
        original = scaling["original_max_position_embeddings"]
        # Its table of angles is built once, for all positions.
        stretch = torch.tensor(scaling["long_factor" if c.max_position_embeddings > original else "short_factor"])
        gain = math.sqrt(1 + math.log(c.max_position_embeddings / original) / math.log(original))
        depth, size = c.scale_depth / math.sqrt(c.num_hidden_layers), c.hidden_size // c.num_attention_heads

        x = self.weights["model.embed_tokens.weight"][ids] * c.scale_emb
        for layer in (f"model.layers.{index}." for index in range(c.num_hidden_layers)):
            a = self.norm(layer + "input_layernorm", x, c.rms_norm_eps)
            q, k, v = (_heads(self.linear(f"{layer}self_attn.{name}_proj", a), size) for name in "qkv")
            q, k = (gain * _rotate(each, torch.arange(len(ids)), 10000, stretch=stretch) for each in (q, k))
            x = x + depth * self.linear(layer + "self_attn.o_proj", _attend(q, k, v))
            b = self.norm(layer + "post_attention_layernorm", x, c.rms_norm_eps)
            gated = functional.silu(self.linear(layer + "mlp.gate_proj", b)) * self.linear(layer + "mlp.up_proj", b)
            x = x + depth * self.linear(layer + "mlp.down_proj", gated)
        x = self.norm("model.norm", x, c.rms_norm_eps) / (c.hidden_size / c.dim_model_base)
        return self.linear("model.embed_tokens", x)


def from_config(config):
    """None for a family that transformers has."""
    if config["model_type"] == "chatglm":
        return ChatGlm2(config) if "ffn_hidden_size" in config else ChatGlm(config)
    model = {"qwen": Qwen, "minicpm": MiniCpm}.get(config["model_type"])
    return model and model(config)


def load(folder):
    """In fp32. The folder must hold exactly the model's tensors."""
    model = from_config(json.loads((folder / "config.json").read_text()))
    if model:
        stored = load_file(folder / "model.safetensors")
        assert {name: tuple(tensor.shape) for name, tensor in stored.items()} == model.shapes()
        model.weights = {name: stored[name].float().clone().requires_grad_() for name in model.weights}
    return model
