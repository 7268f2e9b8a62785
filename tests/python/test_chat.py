"""`chat` and do_predict, against transformers' generate."""

import functools
import json
import os
import pty
import select
import shutil
import signal
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import trl
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, RepetitionPenaltyLogitsProcessor

import jobs
import program
import tiny
import tiny_families
from program import only_error

pytestmark = pytest.mark.usefixtures("shardfit")

CHATML_STOPS = [tiny.SPECIAL_TOKENS.index(token) for token in ("<|im_end|>", "<|endoftext|>")]
ENVIRONMENT = {**os.environ, **jobs.ENVIRONMENT, "OMP_WAIT_POLICY": "passive"}


def command(*arguments):
    return [str(word) for word in (program.PROGRAM, "chat", *arguments, "--device", "cpu")]


def chat(*arguments, lines=(), status=0, env=ENVIRONMENT):
    text = b"".join((line if isinstance(line, bytes) else line.encode()) + b"\n" for line in lines)
    result = subprocess.run(command(*arguments), input=text, capture_output=True, env=env, timeout=300)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert result.returncode == status, result.stderr
    return result


def turns(*arguments, **options):
    return [json.loads(line) for line in chat(*arguments, "--json", **options).stdout.split("\n")[:-1]]


def generate(model, ids, count, penalty=1.0, stops=CHATML_STOPS):
    """Greedy. The models that transformers lacks compute the whole row anew for each token."""
    row = torch.tensor([ids])
    if hasattr(model, "generate"):
        options = {"max_new_tokens": count, "repetition_penalty": penalty, "eos_token_id": stops, "pad_token_id": 0}
        row = model.generate(input_ids=row, attention_mask=torch.ones_like(row), do_sample=False, **options)
    else:
        with torch.no_grad():
            while row.shape[1] < len(ids) + count and (row.shape[1] == len(ids) or row[0, -1] not in stops):
                logits = RepetitionPenaltyLogitsProcessor(penalty)(row, model(row, use_cache=False).logits[:, -1])
                row = torch.cat([row, logits.argmax(-1, keepdim=True)], 1)
    return row[0, len(ids) :].tolist()


@functools.cache
def load(folder):
    return tiny_families.load(folder)


def assert_prompts_follow_saved_template(folder, answers, system=(), **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": text} for text in system]
    for answer in answers:
        messages.append({"role": "user", "content": answer["prompt"]})
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        assert tokenizer.decode(answer["input_ids"]) == expected
        messages.append({"role": "assistant", "content": answer["response"]})


@pytest.fixture
def llama(assets):
    return [assets.model("llama"), "--template", "chatml"]


# ---- The tokens


@pytest.mark.parametrize("family", tiny_families.CONFIGS)
def test_every_family_answers_as_transformers_does(assets, tmp_path, family):
    tiny_families.save_model(tiny_families.CONFIGS[family], tmp_path)
    tiny_families.save_tokenizer(assets.tokenizer, family, tmp_path)
    model = tiny_families.load(tmp_path)
    writer = tiny.Writer(3)
    # The second turn outgrows Phi-3's short rotary, and the third does not fit one pass.
    lines = [writer.text(2, 2), writer.text(20, 20), writer.text(500, 500)]
    template = "chatglm6b" if family == "chatglm" else "chatml"
    stops = [tiny.TOKENIZER_SIZE + 3] if family == "chatglm" else CHATML_STOPS

    # The penalty keeps a random model from repeating one token, which would prove little.
    answers = turns(tmp_path, "--template", template, "--max_new_tokens", 12, "--repetition_penalty", 3, lines=lines)

    assert len(answers[2]["input_ids"]) - answers[2]["cached_tokens"] > 512
    for answer in answers:
        assert answer["output_ids"] == generate(model, answer["input_ids"], 12, 3.0, stops)
    reused = [answer["cached_tokens"] > 0 for answer in answers]
    if family == "qwen3_5":  # A recurrent state serves only if all that it has seen is tokenised alike again.
        seen = [(answer["input_ids"] + answer["output_ids"])[:-1] for answer in answers]
        goes_on = [later["input_ids"][: len(ids)] == ids for ids, later in zip(seen, answers[1:], strict=False)]
        assert reused == [False, *goes_on]
        return
    assert reused == [False, family not in ("chatglm", "phi3"), family != "chatglm"]


def test_an_answer_may_outgrow_the_short_rotary(assets, tmp_path):
    tiny_families.save_model(tiny_families.CONFIGS["phi3"], tmp_path)
    assets.tokenizer.save_pretrained(tmp_path)
    model = tiny_families.load(tmp_path)

    [answer] = turns(tmp_path, "--template", "chatml", "--max_new_tokens", 40, lines=["ba"])

    row = answer["input_ids"] + answer["output_ids"]
    assert len(answer["input_ids"]) < tiny_families.ORIGINAL_POSITIONS < len(row) - 5
    for end in range(len(answer["input_ids"]), len(row)):
        assert model(torch.tensor([row[:end]]), use_cache=False).logits[0, -1].argmax() == row[end]


@pytest.mark.parametrize(("dtype", "slack"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bits_pick_a_token_that_is_all_but_the_likeliest(assets, dtype, slack):
    folder = assets.model("qwen2")
    [answer] = turns(folder, "--template", "qwen", "--infer_dtype", dtype, "--max_new_tokens", 30, lines=["ba do"])

    ids, picked = answer["input_ids"], torch.tensor(answer["output_ids"])
    logits = load(folder)(torch.tensor([ids + answer["output_ids"]])).logits[0, len(ids) - 1 : -1]
    assert (logits.max(-1).values - logits.mean(-1)).min() > 1.5
    assert (logits.max(-1).values - logits.gather(1, picked[:, None])[:, 0]).max() < slack


def test_sampling_follows_the_models_file_and_the_seed(assets, tmp_path):
    folder = shutil.copytree(assets.model("llama"), tmp_path / "model")
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 3, "max_new_tokens": 25, "min_p": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    def ask(*flags):
        return turns(folder, "--template", "chatml", *flags, lines=["ba do"])[0]

    first = ask("--seed", 1)
    assert first["output_ids"] == ask("--seed", 1)["output_ids"] != ask("--seed", 2)["output_ids"]
    ids = first["input_ids"]
    logits = load(assets.model("llama"))(torch.tensor([ids + first["output_ids"]])).logits[0, len(ids) - 1 : -1]
    ranks = [int((row > row[token]).sum()) for row, token in zip(logits, first["output_ids"], strict=True)]
    assert set(ranks) == {0, 1, 2}
    assert ask("--temperature", 0)["output_ids"] == generate(load(assets.model("llama")), ids, 25)
    assert "does not apply min_p" in chat(folder, "--template", "chatml").stderr


@pytest.mark.slow
def test_smollm2_answers_as_transformers_does():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lines = ["What is the capital of France?", "Write a haiku about it, with an emoji.", "Now translate it."]
    answers = turns(name, "--temperature", 0, "--max_new_tokens", 40, lines=lines, env=None)

    assert_prompts_follow_saved_template(name, answers)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for answer in answers:
        assert answer["output_ids"] == generate(model, answer["input_ids"], 40, stops=[2])


# ---- What was trained


def test_an_adapter_is_named_in_any_of_the_peers_ways(make_job, tmp_path):
    job = make_job(finetuning_type="lora", learning_rate=0.05, default_system="Be brief.", additional_target="norm")
    job.train()
    base = job.keys["model_name_or_path"]
    inference = tmp_path / "inference.yaml"
    keys = {"model_name_or_path": base, "adapter_name_or_path": str(job.output), "template": "chatml"}
    inference.write_text(yaml.safe_dump({**keys, "infer_backend": "huggingface", "trust_remote_code": True}))

    def ask(*arguments):
        answers = turns(*arguments, "--temperature", 0, "--max_new_tokens", 10, lines=["ba do", "ki"])
        return [{**answer, "seconds": None} for answer in answers]

    answers = ask(job.output)
    assert_prompts_follow_saved_template(job.output, answers)
    tuned = peft.PeftModel.from_pretrained(tiny_families.load(base), job.output)
    for answer in answers:
        assert answer["output_ids"] == generate(tuned, answer["input_ids"], 10)
    assert answers[0]["output_ids"] != generate(load(base), answers[0]["input_ids"], 10)
    assert ask(inference) == answers
    assert ask(job.file) == answers
    assert ask("--model", base, "--adapters", job.output, "--stream", "true") == answers


@pytest.mark.parametrize(
    "keys",
    [
        {"template": "qwen3", "enable_thinking": False},
        {"template": "glm4", "default_system": "It's \\ {odd}."},
        {"template": None, "template_user": "Q: '{x}'\nA:", "template_assistant": " {x}<|eot_id|>"},
    ],
    ids=["no thinking", "system", "custom"],
)
def test_a_model_is_asked_as_it_was_trained(make_job, keys):
    job = make_job(max_steps=1, **keys)
    job.train()
    assert_prompts_follow_saved_template(job.output, turns(job.output, "--max_new_tokens", 4, lines=["ba", "do", "ki"]))


def test_ms_swifts_template_and_system_text_carry_over(assets, tmp_path):
    data = assets.data / "short.json"
    flags = ["--dataset", data, "--template", "qwen", "--system", "Be brief.", "--max_steps", 1, "--device", "cpu"]
    program.run("sft", "--model", assets.model("qwen2"), *flags, "--output_dir", tmp_path, env=jobs.ENVIRONMENT)
    [adapter] = tmp_path.glob("*/checkpoint-1")

    def ask(*flags):
        return turns("--adapters", adapter, "--max_new_tokens", 4, *flags, lines=["ba", "do"])

    answers = ask()
    assert_prompts_follow_saved_template(adapter, answers, ["Be brief."])
    assert turns(tmp_path, "--max_new_tokens", 4, lines=["ba"])[0]["input_ids"] == answers[0]["input_ids"]
    assert_prompts_follow_saved_template(adapter, ask("--system", "Be long."), ["Be long."])
    for file in [*adapter.glob("*token*"), adapter / "chat_template.jinja"]:  # As ms-swift itself saves an adapter.
        file.unlink()
    shutil.copy(adapter.parent / "args.json", adapter)
    assert ask()[0]["input_ids"] == answers[0]["input_ids"]


# ---- The conversation


def test_lines_are_turns_until_clear_or_exit(assets, llama):
    lines = ["\ufeffba\r", "", "do\\", "ki", "clear", "ba", " exit ", "never"]
    first, second, third = turns(*llama, "--max_new_tokens", 6, lines=lines)

    assert [first["prompt"], second["prompt"]] == ["ba", "do\nki"]
    history = assets.tokenizer.decode(first["input_ids"]) + first["response"]
    assert assets.tokenizer.decode(second["input_ids"]).startswith(history)
    assert second["cached_tokens"] >= len(first["input_ids"])
    assert (third["input_ids"], third["output_ids"]) == (first["input_ids"], first["output_ids"])
    plain = chat(*llama, "--max_new_tokens", 6, lines=lines)
    assert plain.stdout == "".join(answer["response"] + "\n" for answer in (first, second, third))
    assert "raise --max_new_tokens" in plain.stderr


def test_the_streamed_text_is_that_of_the_ids(assets, llama):
    flags = ["--temperature", 50, "--top_k", 0, "--seed", 1, "--max_new_tokens", 300]
    answers = turns(*llama, *flags, lines=["ba", "clear"] * 4)
    assert any("\ufffd" in answer["response"] for answer in answers)
    for answer in answers:
        assert answer["response"] == assets.tokenizer.decode(answer["output_ids"], skip_special_tokens=True)


def test_a_history_that_outgrows_the_context_loses_its_oldest_turns(assets, llama):
    lines = [f"ba {number} do" for number in range(9)]
    result = chat(*llama, "--system", "Be brief.", "--max_length", 150, "--max_new_tokens", 8, "--json", lines=lines)

    assert "forgets the oldest" in result.stderr
    answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    for line, answer in zip(lines, answers, strict=True):
        prompt = assets.tokenizer.decode(answer["input_ids"])
        assert prompt.startswith("<|im_start|>system\nBe brief.")
        assert line in prompt
        assert len(answer["input_ids"]) + 8 <= 150
        assert answer["output_ids"] == generate(load(llama[0]), answer["input_ids"], 8)
    assert lines[0] not in prompt


@pytest.mark.parametrize(("line", "message"), [("ba " * 100, "raise --max_length"), (b"caf\xe9", "not valid UTF-8")])
def test_a_pipe_stops_at_a_message_that_cannot_be_asked(llama, line, message):
    result = chat(*llama, "--max_length", 64, "--max_new_tokens", 2, "--json", lines=["ba", line, "do"], status=2)
    assert result.stdout.count("\n") == 1
    assert "standard input, line 2" in only_error(result)
    assert message in only_error(result)


def read_until(terminal, end, count=1):
    seen = b""
    while seen.count(end) < count:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 65536)
    return seen


def test_a_terminal_gets_no_control_characters_and_can_stop_an_answer(assets, tmp_path):
    folder = shutil.copytree(assets.model("qwen2"), tmp_path / "model")
    [escape] = assets.tokenizer.encode("\x1b")
    # With one large column in the embedding and in the head, the model says nothing but ESC.
    tiny.overwrite_weight(folder, "model.embed_tokens.weight", (slice(None), 0), 50)
    tiny.overwrite_weight(folder, "lm_head.weight", (escape, 0), 50)
    arguments = [folder, "--template", "qwen", "--max_length", 100_000]
    assert chat(*arguments, "--max_new_tokens", 3, lines=["ba"]).stdout == "\x1b\x1b\x1b\n"

    terminal, device = pty.openpty()
    words = command(*arguments, "--max_new_tokens", 90_000)
    with subprocess.Popen(words, stdin=device, stdout=device, stderr=subprocess.DEVNULL, env=ENVIRONMENT) as process:
        try:
            os.write(terminal, b"ba\n")
            shown = read_until(terminal, b"\\x1b", 3)
            process.send_signal(signal.SIGINT)
            shown += read_until(terminal, b"\r\n\r\n")
            os.write(terminal, b"exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(device)
    assert b"\x1b" not in shown


# ---- Refusals


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_looked_for(assets, tmp_path):
    assets.tokenizer.save_pretrained(tmp_path)
    config = json.loads((assets.model("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "intermediate_size": 2**20}))
    error = only_error(chat(tmp_path, "--device_memory", "1GiB", status=3))
    assert "3.00 GiB of weights" in error
    assert "1.00 GiB may be used" in error


def test_bad_input_is_named(assets, make_job, tmp_path):
    model = assets.model("llama")
    broken = shutil.copytree(model, tmp_path / "broken")
    (broken / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    for arguments, message in [
        ([], "Give a model"),
        ([model, "--temprature", 1], 'Did you mean "temperature"'),
        ([model, "--top_p", 2], "top_p"),
        ([model, "--model", model], "Give one"),
        ([model, "--template", "chatmll"], "chatml"),
        (["--adapters", tmp_path], "no adapter_config.json"),
        ([make_job().file], "holds no finished model"),
        ([broken], "generation_config.json: "),
    ]:
        assert message in only_error(chat(*arguments, status=2))


# ---- do_predict

PREDICTING = {"do_predict": True, "predict_with_generate": True, "do_sample": False, "max_new_tokens": 7}


def assert_predicted(job, model, conversations):
    tokenizer = job.assets.tokenizer
    expected = ""
    for system, pairs in conversations:
        prompt = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
        for question, answer in pairs:
            asked = f"{prompt}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            prompt = f"{asked}{answer}<|im_end|>\n"
        predicted = tokenizer.decode(generate(model, tokenizer.encode(asked), 7), skip_special_tokens=True)
        expected += (
            json.dumps({"prompt": asked, "predict": predicted, "label": answer + "\n"}, ensure_ascii=False) + "\n"
        )
    assert (job.output / "generated_predictions.jsonl").read_bytes().decode() == expected
    assert job.read("predict_results.json")["predict_samples"] == len(conversations)


def test_a_job_predicts_without_training(assets, make_job):
    job = make_job(do_train=False, dataset=None, eval_dataset="chats,short", **PREDICTING)
    job.train()
    rows = assets.conversations["chats"] + assets.conversations["short"]  # More than are answered at a time.
    assert_predicted(job, load(assets.model("llama")), rows)
    written = {"generated_predictions.jsonl", "predict_results.json", "shardfit_files.json"}
    assert {file.name for file in job.output.iterdir()} == written


@pytest.mark.parametrize(("method", "ranks"), [("full", 2), ("lora", 1)])
def test_a_job_predicts_with_what_it_has_trained(assets, make_job, method, ranks):
    keys = {"finetuning_type": method, "learning_rate": 0.02, "train_on_prompt": True, "eval_dataset": "chats"}
    job = make_job(ranks=ranks, stage=3, **keys, **PREDICTING)
    job.train()
    model = tiny_families.load(job.output if method == "full" else assets.model("llama"))
    tuned = model if method == "full" else peft.PeftModel.from_pretrained(model, job.output)
    assert_predicted(job, tuned, assets.conversations["chats"])


def test_one_of_torchruns_ranks_predicts_with_the_added_tokens(make_job):
    keys = {"finetuning_type": "lora", "add_special_tokens": "ba do", "bf16": True, "eval_dataset": "short"}
    job = make_job(ranks=2, max_steps=1, **keys, **PREDICTING)
    assert job.train_under_torchrun().stderr.count("Answered 19 rows") == 1
    [answer] = turns(job.output, "--max_new_tokens", 1, lines=["ba do"])
    assert tiny.TOKENIZER_SIZE in answer["input_ids"]


def test_held_out_rows_are_answered_and_the_draws_are_repeatable(make_job):
    job = make_job(max_steps=1, val_size=4, overwrite_output_dir=True, **{**PREDICTING, "do_sample": True})
    files = []
    for _ in range(2):
        job.train()
        files.append((job.output / "generated_predictions.jsonl").read_bytes())
    assert files[0] == files[1]
    assert files[0].count(b"\n") == 4


def test_a_job_that_could_not_predict_is_refused_before_it_trains(make_job):
    job = make_job(eval_dataset="chats", **{**PREDICTING, "max_new_tokens": 1_000_000})
    result = job.train("--device-memory", "400MiB", check=False)
    assert result.returncode == 3
    assert "lower max_new_tokens" in only_error(result)
    assert not job.output.exists()


# ---- Tools

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums é.", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("as_file", [False, True])
def test_tools_and_their_results_are_put_as_the_models_template_puts_them(assets, tmp_path, as_file):
    shutil.copytree(assets.model("llama"), tmp_path / "model")
    shutil.copy(Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja", tmp_path / "model/chat_template.jinja")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS, indent=2), encoding="utf-8-sig", newline="\r\n")
    tools = tmp_path / "tools.json" if as_file else json.dumps(TOOLS)

    first, second = turns(
        tmp_path / "model", "--tools", tools, "--max_new_tokens", 3, lines=["ba?", '/tool {"sum": 4}\\', "/tool 5"]
    )

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    messages = [("user", "ba?"), ("assistant", first["response"]), ("tool", '{"sum": 4}'), ("tool", "5")]
    for answer, count in ((first, 1), (second, 4)):
        said = [{"role": role, "content": text} for role, text in messages[:count]]
        expected = tokenizer.apply_chat_template(said, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(answer["input_ids"]) == expected


def test_a_named_template_takes_tools_and_mistakes_are_named(assets):
    qwen = [assets.model("llama"), "--template", "qwen", "--max_new_tokens", 1, "--tools"]
    _, answer = turns(*qwen, json.dumps(TOOLS), lines=["ba?", "/tool 4"])
    prompt = assets.tokenizer.decode(answer["input_ids"])
    assert '"name": "add"' in prompt and "<tool_response>\n4\n</tool_response>" in prompt
    assert "must follow an answer" in only_error(chat(*qwen, json.dumps(TOOLS), lines=["/tool 4"], status=2))
    assert "not JSON" in only_error(chat(*qwen, "[{", status=2))


def test_tools_that_the_template_leaves_out_and_a_gguf_file_are_refused(assets, tmp_path):
    model = shutil.copytree(assets.model("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert "no place for them" in only_error(chat(model, "--tools", json.dumps(TOOLS), status=2))
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "llama.cpp" in only_error(chat(tmp_path / "model.gguf", status=2))
