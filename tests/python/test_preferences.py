"""DPO and its relatives, KTO and reward models, against fp64 autograd and LLaMA-Factory's recorded curves."""

import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import jobs
import oracle
import preference_oracle
import tiny
import tiny_families
from preference_jobs import PreferenceJob, write_lines
from preference_oracle import Method
from program import SHARED, needs_shared, only_error
from test_quantization import adapted, four_bit_base

JITTER = {"SHARDFIT_STREAM_JITTER": "5"}


@pytest.fixture
def make_job(shardfit, assets, tmp_path_factory):
    return lambda method=None, **keys: PreferenceJob(assets, tmp_path_factory.mktemp("job"), method or Method(), **keys)


METHODS = {
    "dpo": (Method(smoothing=0.1, sft=0.3), {"dpo_label_smoothing": 0.1, "pref_ftx": 0.3}),
    "hinge": (Method("hinge", beta=0.5), {"pref_loss": "hinge", "pref_beta": 0.5}),
    "ipo": (Method("ipo"), {"pref_loss": "ipo"}),
    "orpo": (Method("orpo", sft=1), {"pref_loss": "orpo"}),
    "simpo": (Method("simpo", beta=2, gamma=0.5), {"pref_loss": "simpo", "pref_beta": 2}),
    "kto": (Method("kto", sft=0.2, weights=(1, 1.5)), {"pref_ftx": 0.2, "kto_rejected_weight": 1.5}),
    "swift dpo": (Method(swift=True, sft=0.5), {"rpo_alpha": 0.5}),
    "swift orpo": (Method("orpo", True, sft=1), {"rlhf_type": "orpo"}),
    "swift simpo": (Method("simpo", True, beta=2, gamma=1, sft=1), {"rlhf_type": "simpo"}),
    "swift cpo": (Method("cpo", True, sft=1, smoothing=0.2), {"rlhf_type": "cpo", "label_smoothing": 0.2}),
    "swift kto": (Method("kto", True, weights=(1.3, 1)), {"rlhf_type": "kto", "desirable_weight": 1.3}),
}


@pytest.mark.parametrize("name", METHODS)
def test_each_method_gives_the_result_of_autograd(make_job, name):
    method, keys = METHODS[name]
    job = make_job(method, **keys)
    job.train()
    job.assert_matches_oracle()


@pytest.mark.parametrize(
    ("name", "zero", "env"),
    [
        ("dpo", {"stage": 3, **jobs.offload("cpu", weights=True)}, JITTER),
        ("kto", {"stage": 2}, JITTER),
        ("swift simpo", {"stage": 1}, {"SHARDFIT_PORTABLE_OPS": 1}),
    ],
)
def test_ranks_stages_tiers_and_sweeps_change_nothing(make_job, name, zero, env):
    method, keys = METHODS[name]
    job = make_job(method, model="qwen2", ranks=2, zero=zero, gradient_accumulation_steps=2, **keys)
    job.train("--placement", "exact", env=env)
    job.assert_matches_oracle()
    assert json.loads((job.output / "plan.json").read_text())["sweeps"] > 1


@pytest.mark.parametrize("family", ["gemma2", "phi3", "qwen3_5"])
def test_windows_caps_and_models_that_cannot_share_a_prompt(make_job, assets, tmp_path, monkeypatch, family):
    monkeypatch.setattr(oracle, "load", tiny_families.load)
    tiny_families.save_model(tiny_families.CONFIGS[family], tmp_path)
    assets.tokenizer.save_pretrained(tmp_path)
    job = make_job(model=tmp_path, max_steps=2)
    job.train()
    job.assert_follows(oracle.load(tmp_path))


def test_the_models_own_template_gives_the_same_pairs(make_job, assets, tmp_path):
    model = shutil.copytree(assets.model("llama"), tmp_path / "model")
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    (model / "chat_template.jinja").write_text(
        turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    own, named = (make_job(model=model, template=name, cutoff_len=512).preview() for name in (None, "chatml"))
    for found, wanted in zip(own, named, strict=True):
        assert found["rejected_input_ids"] == wanted["rejected_input_ids"]
        assert found["chosen_labels"][:-1] == wanted["chosen_labels"][:-1]  # But for the line break after the end.


def test_dpo_starts_at_exactly_no_reward_and_runs_each_prompt_once(make_job):
    job = make_job(max_steps=2, bf16=True)
    job.train()
    first = job.entries()[0]
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-12)
    assert [first[f"rewards/{name}"] for name in ("chosen", "rejected", "margins", "accuracies")] == [0] * 4
    whole = sum(len(sample.first[0]) + len(sample.second[0]) for sample in job.samples())
    prompts = sum(sample.first[1].count(oracle.NO_LABEL) - 1 for sample in job.samples())
    assert json.loads((job.output / "train_results.json").read_text())["train_tokens"] == whole - prompts


def test_the_planned_state_is_that_of_supervised_tuning(make_job, assets):
    def state(plan):
        return sum(each["bytes"] for each in plan["buffers"] if each["category"] in ("weights", "gradients", "moments"))

    assert (
        state(make_job().plan())
        == state(make_job(stage="sft", dataset="short", dataset_dir=str(assets.data)).plan())
        > 0
    )


def test_the_planned_time_has_the_reference_pass(make_job):
    with_reference, without = (make_job(pref_loss=loss).plan() for loss in ("sigmoid", "simpo"))
    assert without["run_seconds"] == pytest.approx(3 * without["step_seconds"])
    assert with_reference["run_seconds"] == pytest.approx((3 + 2 / 3) * with_reference["step_seconds"])


def random_adapter(model, folder, seed, dropout=0.3):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    adapted = peft.get_peft_model(oracle.load(model), config)
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            weight.mul_(0.1 if "lora_B" in name else 1)
    adapted.save_pretrained(folder)
    return folder


def with_adapter(model, adapter):
    """Without dropout."""
    return peft.PeftModel.from_pretrained(oracle.load(model), adapter, is_trainable=True).double().eval()


@pytest.mark.parametrize("has_own_reference", [False, True])
def test_a_continued_adapter_is_held_against_the_bare_base_or_the_named_adapter(make_job, tmp_path, has_own_reference):
    job = make_job(finetuning_type="lora", model="qwen2")
    start, other = (random_adapter(job.model, tmp_path / str(seed), seed) for seed in (1, 2))
    job.keys |= {"adapter_name_or_path": str(start), "ref_model_adapters": str(other) if has_own_reference else None}
    job.train()
    reference = with_adapter(job.model, other) if has_own_reference else oracle.load(job.model).double()
    job.assert_follows(with_adapter(job.model, start), reference)


def test_adapters_below_the_trained_one_stay_in_the_reference(make_job, tmp_path):
    job = make_job(finetuning_type="lora", model="qwen2")
    below, start = (random_adapter(job.model, tmp_path / str(seed), seed) for seed in (1, 2))
    job.keys["adapter_name_or_path"] = f"{below},{start}"
    job.train()
    merged, reference = (with_adapter(job.model, below).merge_and_unload() for _ in range(2))
    job.assert_follows(peft.PeftModel.from_pretrained(merged, start, is_trainable=True).double().eval(), reference)


def test_an_adapter_is_evaluated_alone_against_its_base(make_job, tmp_path):
    job = make_job(finetuning_type="lora", do_train=False, do_eval=True, dataset=None, eval_dataset="pairs", ranks=2)
    job.keys["adapter_name_or_path"] = str(random_adapter(job.model, tmp_path, 1))
    job.train()
    models = with_adapter(job.model, tmp_path), oracle.load(job.model).double()
    loss, metrics = preference_oracle.pair_loss(job.method, *models, job.samples())
    expected = {f"eval_{name}": value.item() for name, value in {"loss": loss, **metrics}.items()}
    found = json.loads((job.output / "eval_results.json").read_text())
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


def test_a_reward_model_on_a_quantised_base_is_evaluated_alone_as_after_its_run(make_job):
    keys = {"finetuning_type": "lora", "quantization_bit": 4, "do_eval": True, "eval_dataset": "pairs"}
    trained = make_job(Method("rm"), optim="adamw_8bit", **keys)
    trained.train()
    alone = make_job(Method("rm"), do_train=False, dataset=None, adapter_name_or_path=str(trained.output), **keys)
    alone.train()
    found, expected = (json.loads((job.output / "eval_results.json").read_text()) for job in (alone, trained))
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


def test_qlora_is_held_against_the_quantised_base(make_job, tmp_path):
    job = make_job(finetuning_type="lora", quantization_bit=4, ranks=2, zero={"stage": 3}, max_steps=2)
    job.keys["adapter_name_or_path"] = str(random_adapter(job.model, tmp_path, 1, dropout=0))
    job.train()
    job.assert_follows(adapted(four_bit_base(job.model), tmp_path), four_bit_base(job.model))


def test_another_model_can_be_the_reference_if_it_has_the_same_shape(make_job, assets, tmp_path):
    other = shutil.copytree(assets.model("llama"), tmp_path / "other")
    tiny.overwrite_weight(other, "model.norm.weight", slice(0, 20), 0.5)
    job = make_job(ref_model=str(other))
    job.train()
    job.assert_matches_oracle(oracle.load(other).double())

    job = make_job(ref_model=str(assets.model("biased")))
    assert "must be of the same architecture" in only_error(job.train(check=False))


def test_a_reference_whose_head_has_left_its_embedding_is_refused(make_job, assets, tmp_path):
    other = shutil.copytree(assets.model("llama"), tmp_path / "other")
    tensors = {name: tensor.clone() for name, tensor in load_file(other / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] / 2
    save_file(tensors, other / "model.safetensors", metadata={"format": "pt"})
    assert "the same tie_word_embeddings" in only_error(make_job(ref_model=str(other)).train(check=False))


def test_saved_scores_serve_only_the_reference_that_gave_them(make_job, assets, tmp_path):
    first, moved, other = (shutil.copytree(assets.model("llama"), tmp_path / run / "merged") for run in "abc")
    tiny.overwrite_weight(other, "model.norm.weight", slice(0, 20), 0.5)
    job = make_job(ref_model=str(first), finetuning_type="lora", save_strategy="steps", save_steps=2)
    job.train()

    def scores_again(**keys):
        resumed = make_job(finetuning_type="lora", resume_from_checkpoint=str(job.output / "checkpoint-2"), **keys)
        return "reference log-probabilities of" in resumed.train().stderr

    assert not scores_again(ref_model=str(moved))
    assert scores_again(ref_model=str(other))
    assert scores_again(ref_model=str(first), quantization_bit=4)


@pytest.mark.parametrize("name", ["dpo", "swift kto"])
def test_a_run_resumes_on_other_ranks_without_scoring_again(make_job, name):
    method, keys = METHODS[name]
    job = make_job(method, save_strategy="steps", save_steps=2, **keys)
    assert "reference log-probabilities of" in job.train().stderr
    whole = job.entries()
    shutil.rmtree(job.output / "checkpoint-3")
    job.ranks = 2
    assert (
        "reference log-probabilities of"
        not in job.train("--resume_from_checkpoint", job.output / "checkpoint-2").stderr
    )
    for found, wanted in zip(job.entries(), whole, strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=2e-5)


def test_a_run_that_is_made_longer_scores_its_new_samples_with_the_reference(make_job):
    job = make_job(max_steps=1, save_strategy="steps")
    assert "reference log-probabilities of 6 rows" in job.train().stderr
    job.keys |= {"max_steps": 3, "resume_from_checkpoint": True}
    assert "reference log-probabilities of 4 rows" in job.train().stderr
    job.assert_matches_oracle()


def test_evaluation_gives_the_loss_and_rewards_of_the_held_out_pairs(make_job):
    job = make_job(val_size=0.4, eval_strategy="steps", eval_steps=3, metric_for_best_model="eval_rewards/margins")
    job.train()
    held_out = oracle.split(job.samples(), 0.4)[1]
    models = (oracle.load(folder).double() for folder in (job.output, job.model))
    loss, metrics = preference_oracle.pair_loss(job.method, *models, held_out)
    expected = {f"eval_{name}": value.item() for name, value in {"loss": loss, **metrics}.items()}
    found = job.entries("eval_loss")[0]
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


class WithValueHead(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.body = oracle.load(folder).model.double()
        head = load_file(folder / "value_head.safetensors")
        self.weight, self.bias = (torch.nn.Parameter(head[f"v_head.summary.{n}"].double()) for n in ("weight", "bias"))

    def forward(self, ids):
        return (self.body(torch.tensor([ids]), use_cache=False).last_hidden_state[0, -1] @ self.weight.T + self.bias)[0]


class Classifier(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.double().eval()

    def forward(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0, 0]


@pytest.mark.parametrize(("model", "ranks"), [("llama", 1), ("qwen2", 2)])
def test_a_reward_model_with_a_value_head_gives_the_result_of_autograd(make_job, assets, tmp_path, model, ranks):
    start = shutil.copytree(assets.model(model), tmp_path / "model")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps({**config, "summary_dropout_prob": 0}))
    head = {"v_head.summary.weight": torch.linspace(-0.1, 0.1, 64)[None], "v_head.summary.bias": torch.tensor([0.3])}
    save_file(head, start / "value_head.safetensors")
    job = make_job(Method("rm"), model=start, ranks=ranks, zero={"stage": 3})
    job.train()
    expected = WithValueHead(start)
    job.assert_follows(expected)
    found = WithValueHead(job.output).state_dict()
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=jobs.WEIGHT_TOLERANCE)


def test_a_new_value_head_resumes_beside_an_adapter_and_is_exported(make_job, shardfit, tmp_path):
    job = make_job(Method("rm"), finetuning_type="lora", save_strategy="steps", save_steps=2)
    job.train()
    whole, head = job.entries(), load_file(job.output / "value_head.safetensors")
    assert {name: list(x.shape) for name, x in head.items()} == {
        "v_head.summary.weight": [1, 64],
        "v_head.summary.bias": [1],
    }
    assert all("lora_" in name for name in load_file(job.output / "adapter_model.safetensors"))
    shutil.rmtree(job.output / "checkpoint-3")
    job.train("--resume_from_checkpoint", job.output / "checkpoint-2")
    assert job.entries() == whole
    torch.testing.assert_close(load_file(job.output / "value_head.safetensors"), head, rtol=0, atol=0)
    shardfit("export", "--adapter_name_or_path", job.output, "--export_dir", tmp_path / "merged")
    torch.testing.assert_close(load_file(tmp_path / "merged/value_head.safetensors"), head, rtol=0, atol=0)
    oracle.load(tmp_path / "merged")


def test_the_output_layer_that_a_reward_model_carries_grows_with_its_vocabulary(make_job):
    job = make_job(Method("rm"), model="qwen2", max_steps=1, add_tokens=",".join(f"<new{i}>" for i in range(200)))
    job.train()
    before, after = (oracle.load(folder).lm_head.weight for folder in (job.model, job.output))
    assert len(after) > len(before)
    mean = before.mean(0).bfloat16().float()  # The layer keeps its stored type.
    torch.testing.assert_close(after, torch.cat([before, mean.expand(len(after) - len(before), -1)]))


def test_a_margin_that_dataset_info_does_not_name_is_left_alone(make_job):
    job = make_job(Method("rm"))
    plain = job.preview()
    rows = [json.loads(line) for line in (job.folder / "rows.jsonl").read_text().splitlines()]
    write_lines(job.folder / "rows.jsonl", [{**row, "margin": "wide" if row["liked"] else 3} for row in rows])
    assert job.preview() == plain


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_transformers_loads_a_classifier_that_goes_on_training_as_autograd_does(make_job, shardfit, tmp_path, tuner):
    method = Method("rm", True, centering=0.05)
    keys = {"rlhf_type": "rm", "tuner_type": tuner, "center_rewards_coefficient": 0.05}
    first = make_job(method, max_steps=1, **keys)
    first.train()

    def load(job):
        if tuner == "full":
            model, info = AutoModelForSequenceClassification.from_pretrained(job.result(), output_loading_info=True)
            assert not any(info.values()), info
            return Classifier(model)
        torch.manual_seed(0)  # For the head that the adapter replaces.
        base = AutoModelForSequenceClassification.from_pretrained(first.model, num_labels=1)
        base.config.pad_token_id = first.assets.tokenizer.eos_token_id
        return Classifier(peft.PeftModel.from_pretrained(base, job.result(), is_trainable=True))

    job = make_job(
        method, **keys, **({"model": first.result()} if tuner == "full" else {"adapters": str(first.result())})
    )
    job.train()
    expected = load(first)
    job.assert_follows(expected)
    torch.testing.assert_close(load(job).state_dict(), expected.state_dict(), rtol=0, atol=jobs.WEIGHT_TOLERANCE)
    if tuner == "lora":
        shardfit("export", "--adapters", job.result(), "--merge_lora", "true", "--output_dir", tmp_path / "merged")
        merged = Classifier(AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged"))
        assert merged([5, 6, 7]).item() == pytest.approx(expected([5, 6, 7]).item(), abs=1e-4)


def turn(role, text):
    return {"role": role, "content": text}


def test_every_usual_form_of_a_pair_gives_the_same_tokens(make_job, tmp_path):
    ask, yes, no = turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")
    forms = [
        {"messages": [ask, yes], "rejected_response": "b"},
        {"messages": [ask, yes], "rejected_messages": [ask, no]},
        {"messages": [ask], "chosen": yes, "rejected": no},
        {"query": "q", "response": "a", "rejected_response": "b"},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"Question": "q", "Chosen": "a", "Rejected": "b"},
        {"prompt": [ask], "chosen": [yes], "rejected": [no]},
        {"chosen": [ask, yes], "rejected": [ask, no]},
        {"prompt": "q", "chosen": json.dumps([ask, yes]), "rejected": json.dumps([ask, no]), "messages": [ask, yes]},
        {"instruction": "q", "input": "", "output": ["a", "b"]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
    ]
    rows = make_job(Method(swift=True), dataset=str(write_lines(tmp_path / "forms.jsonl", forms))).preview()
    assert rows == [rows[0]] * len(forms)
    assert rows[0]["chosen_input_ids"] != rows[0]["rejected_input_ids"]


def test_rows_that_compare_nothing_are_named(make_job, tmp_path):
    good = {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [{"prompt": "q", "chosen": "a"}, {**good, "rejected": "a"}, {**good, "margin": "wide"}, *[good] * 30]
    job = make_job(Method(swift=True), dataset=str(write_lines(tmp_path / "rows.jsonl", rows)), max_steps=1)
    printed = job.train().stderr
    for line, cause in enumerate(["it has no rejected answer", "its two answers are the same", '"margin" is not'], 1):
        assert any(cause in text and f"rows.jsonl:{line})" in text for text in printed.splitlines())


@pytest.mark.parametrize(
    ("method", "keys", "words"),
    [
        (Method(), {"stage": "ppo"}, "PPO is not supported"),
        (Method(swift=True), {"rlhf_type": "grpo", "reward_funcs": "accuracy"}, "GRPO is not supported"),
        (Method(), {"stage": "sft"}, "stage: dpo"),
        (Method(), {"stage": "kto"}, "stage: dpo"),
        (Method(), {"pref_loss": "hinge", "dpo_label_smoothing": 0.1}, "no label smoothing"),
        (Method(), {"pref_bco_weight": 1}, "pref_bco_weight"),
        (Method(swift=True), {"rlhf_type": "kto"}, '"label" is missing'),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(make_job, method, keys, words):
    assert words in only_error(make_job(method, **keys).train(check=False))


@pytest.fixture(scope="module")
def fixed_start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    subprocess.run([sys.executable, SHARED / "bench/fixed_start.py", folder], check=True)
    return folder


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["dpo", "orpo", "simpo", "kto", "rm"])
def test_a_pretrained_model_follows_the_curve_of_llamafactory(shardfit, fixed_start, tmp_path, name):
    curve = json.loads((SHARED / "bench/preference-curves.json").read_text())[name]
    keys = [key.replace("START", str(fixed_start)) for key in curve["overrides"]]
    flags = ["--nproc", curve["ranks"], "--device", "cpu", f"output_dir={tmp_path}"]
    shardfit("train", f"{curve['job']}.yaml", *keys, *flags, cwd=SHARED / "bench", timeout=900)
    steps = [
        step for step in json.loads((tmp_path / "trainer_state.json").read_text())["log_history"] if "loss" in step
    ]
    assert [step["loss"] for step in steps] == pytest.approx(curve["loss"], rel=0.001)
    assert [step["grad_norm"] for step in steps] == pytest.approx(curve["grad_norm"], rel=0.01)
    for key in curve.keys() & {*steps[1]} - {"loss", "grad_norm"}:
        assert [step.get(key) for step in steps] == pytest.approx(curve[key], rel=0.005, abs=0.002), key
