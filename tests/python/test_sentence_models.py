"""An embedding model that sentence-transformers saved gives its vectors, or is refused by name."""

import copy
import json
import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers.processors import TemplateProcessing

import embedding_jobs
import jobs
import program
import tiny

pytestmark = pytest.mark.usefixtures("shardfit")

WRITER = tiny.Writer(11)
TEXTS = [WRITER.text(2, 4), WRITER.text(5, 8), WRITER.text(40, 40)]
PROMPTS = {"query": "kale ba: ", "document": "", "clustering": "do mi\n"}
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
BODY, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def original(assets, tmp_path_factory):
    """Its tokenizer frames a text, cuts the longest one, and has kept a chat template that must not be used."""
    body = shutil.copytree(assets.model("llama"), tmp_path_factory.mktemp("body"), dirs_exist_ok=True)
    tokenizer = copy.deepcopy(assets.tokenizer)
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in (tokenizer.bos_token, tokenizer.eos_token)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{ends[0][0]} $A {ends[1][0]}", special_tokens=ends
    )
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 32
    tokenizer.save_pretrained(body)
    folder = tmp_path_factory.mktemp("original")
    modules = [Transformer(str(body)), Pooling(64, "lasttoken"), Normalize()]
    SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu").save(str(folder), create_model_card=False)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    return folder


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(file, change):
    """`change` is keys to set, or a function that gives the new content."""
    content = json.loads(file.read_text())
    file.write_text(json.dumps(change(content) if callable(change) else content | change))


def run_embed(model, *flags, check=True):
    (model / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    files = ("--input", model / "texts.txt", "--output", model / "vectors.npy")
    return program.run("embed", model, *files, "--device", "cpu", *flags, env=jobs.ENVIRONMENT, check=check)


def embed(model, *flags):
    run_embed(model, *flags)
    return np.load(model / "vectors.npy")


def encode(model, **options):
    return SentenceTransformer(str(model), device="cpu").encode(TEXTS, **options)


VARIANTS = {
    "as saved": {},
    "a default prompt": {WHOLE: {"default_prompt_name": "query"}},
    "not normalised": {MODULES: lambda modules: modules[:2]},
    "cut short": {WHOLE: {"truncate_dim": 10}},
    "as release 5 saved it": {
        MODULES: lambda modules: [
            module | {"type": "sentence_transformers.models." + module["type"].rpartition(".")[2]} for module in modules
        ],
        POOLING: lambda _: {
            "word_embedding_dimension": 64,
            "pooling_mode_mean_tokens": False,
            "pooling_mode_lasttoken": True,
        },
        BODY: lambda _: {"max_seq_length": 20, "do_lower_case": False},
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_embed_gives_the_vectors_of_sentence_transformers(model, variant):
    for name, change in VARIANTS[variant].items():
        edit(model / name, change)
    np.testing.assert_allclose(embed(model), encode(model), atol=2e-5)


def test_a_prompt_is_chosen_by_name(model):
    vectors = embed(model, "--prompt_name", "clustering")
    np.testing.assert_allclose(vectors, encode(model, prompt_name="clustering"), atol=1e-5)
    assert '"clustering", "document", "query"' in program.only_error(
        run_embed(model, "--prompt_name", "x", check=False)
    )


DENSE = {"idx": 2, "name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (POOLING, {"pooling_mode": "mean"}, 'pooling_mode is "mean"'),
        (POOLING, {"pooling_mode": ["lasttoken", "max"]}, "pooling_mode"),
        (POOLING, lambda _: {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}, "pooling_mode_cls_token"),
        (POOLING, lambda _: {}, "mean by default"),
        (MODULES, lambda modules: [*modules[:2], DENSE, modules[2]], "Dense"),
        (MODULES, lambda modules: [modules[0] | {"type": "own.Transformer"}, *modules[1:]], "own.Transformer"),
        (MODULES, lambda modules: [modules[0], modules[1] | {"path": "../other"}], "path"),
        (MODULES, lambda modules: modules[:1], "no Pooling"),
        (MODULES, lambda _: {}, "a list of objects"),
        (BODY, {"do_lower_case": True}, "do_lower_case"),
        (BODY, {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        (BODY, {"config_args": {"is_causal": False}}, "config_args"),
        (BODY, {"modality_config": {"message": {"method": "forward"}}}, "modality_config.message"),
        (WHOLE, {"default_prompt_name": "other"}, "default_prompt_name"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(model, name, change, words):
    edit(model / name, change)
    result = run_embed(model, check=False)
    assert result.returncode == 2
    assert name in program.only_error(result) and words in result.stderr


def tune(assets, model, tmp_path, **flags):
    """By a step too small to move the vectors."""
    rows = embedding_jobs.retrieval_rows(4)
    job = embedding_jobs.EmbeddingJob(assets, tmp_path, rows, model=model, max_steps=1, learning_rate=1e-12, **flags)
    if "template" not in flags:
        del job.flags["template"]
    job.train()
    return job.result


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_tuned_model_keeps_its_prompts_and_the_form_of_its_vectors(assets, model, tmp_path, tuner):
    edit(model / WHOLE, {"default_prompt_name": "query", "truncate_dim": 40})
    edit(model / MODULES, lambda modules: modules[:2])
    result = tune(assets, model, tmp_path, tuner_type=tuner)
    assert SentenceTransformer(str(result), device="cpu").prompts == PROMPTS
    before = encode(model)
    np.testing.assert_allclose(encode(result), before, atol=2e-5)
    np.testing.assert_allclose(embed(result), before, atol=2e-5)


def test_prompts_stand_inside_a_template_that_the_job_names(assets, model, tmp_path):
    result = tune(
        assets, model, tmp_path, template="llama", max_length=1000
    )  # This one ends in a space before the text.
    for name in ("query", "document"):
        vectors = embed(result, "--prompt_name", name)
        np.testing.assert_allclose(vectors, encode(result, prompt_name=name), atol=1e-5)
    np.testing.assert_allclose(embed(result), encode(result), atol=1e-5)


def test_a_run_for_the_last_token_resumes_on_a_model_that_pools_otherwise(assets, model, tmp_path):
    rows = embedding_jobs.retrieval_rows(12)
    job = embedding_jobs.EmbeddingJob(assets, tmp_path, rows, model=model, save_steps=2, max_length=256)
    job.train()
    losses = job.logged("loss")
    shutil.rmtree(job.result)
    edit(model / POOLING, {"pooling_mode": "mean"})
    assert "goes on so" in job.train("--resume_from_checkpoint", job.output / "checkpoint-2").stderr
    assert job.logged("loss") == losses
    job.flags["output_dir"] = tmp_path / "new"
    assert "pooling_mode" in program.only_error(job.train(check=False))
