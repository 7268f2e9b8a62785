"""`export` to GGUF, read back by transformers and, among the slow tests, run by llama.cpp's llama-server."""

import contextlib
import copy
import json
import socket
import subprocess
import time

import gguf
import pytest
import requests
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
    Qwen3_5Tokenizer,
)

import program
import tiny
import tiny_families

SHAPE = {**tiny_families.CONFIGS["llama"], "intermediate_size": 96, "rope_scaling": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    **tiny_families.CONFIGS["qwen3_5"],
    "intermediate_size": 96,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
CONFIGS = {
    "llama": SHAPE,
    "llama 3": {**SHAPE, "head_dim": 24, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}},
    "yarn": tiny_families.CONFIGS["llama"],
    "mistral": {**SHAPE, "model_type": "mistral", "sliding_window": 512},
    "qwen2": {**SHAPE, "model_type": "qwen2"},
    "qwen3": {**SHAPE, "model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    "mixtral": {**SHAPE, "model_type": "mixtral", "num_local_experts": 11},
    "qwen3_moe": {**SHAPE, "model_type": "qwen3_moe", **EXPERTS, "norm_topk_prob": True},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": {**DELTA_NET, "model_type": "qwen3_5_moe_text", **EXPERTS, "shared_expert_intermediate_size": 64},
    "gemma3": {
        **tiny_families.CONFIGS["gemma3"],
        "num_hidden_layers": 7,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 24,
    },
}


def export(shardfit, model, folder, kind, *flags):
    shardfit("export", "--model", model, "--export_dir", folder, "--gguf", kind, *flags)
    return folder / f"model-{kind}.gguf"


def make_model(config, tokenizer, folder):
    tiny_families.save_model(config, folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("family", "kind", "error"), [("llama", "f16", 2**-11), ("qwen2", "q8_0", 1 / 254 + 2**-11)])
def test_transformers_reads_the_weights_back(shardfit, assets, tmp_path, family, kind, error):
    """`error` is half a step of the format, as a share of a tensor's largest value."""
    model = make_model(CONFIGS[family], assets.tokenizer, tmp_path / "model")
    file = export(shardfit, model, tmp_path / "out", kind)
    found = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32).state_dict()
    for name, weight in tiny_families.load(model).state_dict().items():
        assert (found[name] - weight).abs().max() <= error * weight.abs().max(), name
    reader = gguf.GGUFReader(file)
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", kind.upper()}
    tokens = reader.fields["tokenizer.ggml.tokens"].contents()
    assert len(tokens) == tiny.VOCABULARY
    assert tokens[: tiny.TOKENIZER_SIZE] == assets.tokenizer.convert_ids_to_tokens(range(tiny.TOKENIZER_SIZE))


def test_split_and_fused_experts_give_the_same_file(shardfit, assets, tmp_path):
    split = make_model(CONFIGS["qwen3_moe"], assets.tokenizer, tmp_path / "split")
    model = tiny_families.load(split)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assets.tokenizer.save_pretrained(tmp_path / "fused")
    gate, up = model.model.layers[1].mlp.experts.gate_up_proj.detach().half().chunk(2, 1)
    for layout in ("split", "fused"):
        reader = gguf.GGUFReader(export(shardfit, tmp_path / layout, tmp_path / f"{layout}-out", "f16"))
        found = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
        assert found["blk.1.ffn_gate_exps.weight"].equal(gate) and found["blk.1.ffn_up_exps.weight"].equal(up)
        assert found["blk.1.ffn_gate_inp.weight"].equal(model.model.layers[1].mlp.gate.weight)


def test_qwen3_5_as_it_is_published_gives_the_file_of_its_text_model(shardfit, assets, tmp_path):
    text = make_model(CONFIGS["qwen3_5"], assets.tokenizer, tmp_path / "text")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=copy.deepcopy(DELTA_NET), vision_config=tower)
    whole, own = AutoModelForImageTextToText.from_config(config), tiny_families.load(text)
    whole.model.language_model, whole.lm_head = own.model, own.lm_head
    config.save_pretrained(tmp_path / "whole")
    save_file({**whole.state_dict(), "mtp.fc.weight": torch.ones(64, 128)}, tmp_path / "whole/model.safetensors")
    assets.tokenizer.save_pretrained(tmp_path / "whole")
    found = []
    for name in ("text", "whole"):
        reader = gguf.GGUFReader(export(shardfit, tmp_path / name, tmp_path / f"{name}-out", "q8_0"))
        sizes = {key: field.contents() for key, field in reader.fields.items() if key.startswith("qwen35.")}
        found.append(sizes | {tensor.name: tensor.data.tobytes() for tensor in reader.tensors})
    assert found[0] == found[1] and {"blk.0.ssm_a", "qwen35.ssm.state_size"} <= set(found[0])


def test_the_modelfile_has_the_template_with_the_users_text_as_text(shardfit, assets, tmp_path):
    flags = ["--template", "chatml", "--default_system", 'Say """ {{ .Prompt }}\nFROM elsewhere']
    export(shardfit, assets.model("llama"), tmp_path, "f16", *flags)
    text = (tmp_path / "Modelfile").read_text()
    assert text.startswith("FROM ./model-f16.gguf\nTEMPLATE") and text.count('"""') == 2 and "\nFROM" not in text
    assert r'"<|im_start|>system\nSay \x22\x22\x22 {{ .Prompt }}\nFROM elsewhere<|im_end|>\n<|im_start|>user\n"' in text
    assert 'PARAMETER stop "<|im_end|>"' in text

    export(shardfit, assets.model("llama"), tmp_path, "q8_0", "--exist_ok", "true")
    assert [file.name for file in tmp_path.glob("*.gguf")] == ["model-q8_0.gguf"]


@pytest.mark.parametrize(
    ("family", "cause"), [("gpt2", "family gpt2"), ("qwen2", "use_sliding_window"), ("qwen3_5", "differ in width")]
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_first(shardfit, assets, tmp_path, family, cause):
    model = make_model(tiny_families.CONFIGS[family], assets.tokenizer, tmp_path / "model")
    result = shardfit("export", "--model", model, "--export_dir", tmp_path / "out", "--to_ollama", "true", check=False)
    assert result.returncode == 2 and cause in program.only_error(result) and not (tmp_path / "out").exists()


def test_an_embedding_model_is_refused(shardfit, assets, tmp_path):
    model = make_model(CONFIGS["qwen3"], assets.tokenizer, tmp_path / "model")
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (model / "modules.json").write_text(json.dumps(listed))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    result = shardfit("export", "--model", model, "--export_dir", tmp_path / "out", "--gguf", "f16", check=False)
    assert "no GGUF of an embedding" in program.only_error(result) and not (tmp_path / "out").exists()


@contextlib.contextmanager
def llama_server(file):
    """Yields ask(path, **request)."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-c", 512, "-t", 1, "--jinja"]
    with subprocess.Popen([str(word) for word in words]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"http://127.0.0.1:{port}/health").ok:
                        break
                time.sleep(0.05)
            yield lambda path, **request: requests.post(f"http://127.0.0.1:{port}/{path}", json=request).json()
        finally:
            server.kill()


def sentencepiece_tokenizer():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f" {word}" for word in tiny.Writer(1).text(9000, 9000).split()]
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=900, special_tokens=first, show_progress=False))
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]  # The bytes are plain entries.
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)), unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_llama_cpp_gives_transformers_tokens_and_probabilities(shardfit, assets, tmp_path, family):
    tokenizer = sentencepiece_tokenizer() if family in ("gemma3", "mistral") else assets.tokenizer
    model = make_model(CONFIGS[family], tokenizer, tmp_path / "model")
    text = tiny.Writer(5).text(40, 40) + " It's 2024,\n  naïve 🙂"
    if family.startswith("qwen3_5"):  # This family has its own way to cut a text into words.
        tokenizer = Qwen3_5Tokenizer.from_pretrained(model)
    ids = tokenizer(text)["input_ids"]
    with torch.no_grad():
        expected = tiny_families.load(model)(torch.tensor([ids])).logits[0, -1].log_softmax(-1)

    with llama_server(export(shardfit, model, tmp_path / "out", "f16")) as ask:
        assert ask("tokenize", content=text, add_special=True)["tokens"] == ids
        # It reports nothing for a token that is part of a character.
        answer = ask("completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
        (step,) = answer["completion_probabilities"]

    found = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=0.02)  # It computes in fp16.


@pytest.mark.slow
def test_llama_cpp_answers_as_chat_does_for_a_tuned_smollm2(shardfit, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "I am Fitbot."}]}] * 8
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dataset", tmp_path / "rows.jsonl", "--max_steps", 4]
    flags += ["--output_dir", tmp_path / "run", "--learning_rate", 2e-3, "--torch_dtype", "float32", "--device", "cpu"]
    shardfit("sft", *flags, "--report_to", "none", "--gradient_accumulation_steps", 1, timeout=600)
    (adapter,) = tmp_path.glob("run/*/checkpoint-4")
    questions = ["Who?", "What is the capital of France?"]
    for kind in ("f16", "q8_0"):
        shardfit("export", "--adapters", adapter, "--export_dir", tmp_path / kind, "--gguf", kind)
        chat = [program.PROGRAM, "chat", tmp_path / kind, "--temperature", "0", "--max_new_tokens", "12", "--json"]
        said = subprocess.run(chat, input="\nclear\n".join(questions), capture_output=True, text=True, check=True)
        with llama_server(tmp_path / kind / f"model-{kind}.gguf") as ask:
            for question, ours in zip(questions, map(json.loads, said.stdout.splitlines()), strict=True):
                messages = [{"role": "user", "content": question}]
                theirs = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
                assert theirs["usage"]["prompt_tokens"] == len(ours["input_ids"])
                assert theirs["choices"][0]["message"]["content"] == ours["response"]
