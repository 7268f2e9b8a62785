"""push_to_hub, through each hub's own client to a mock."""

import json

import pytest

from mock_uploads import MODELSCOPE_TOKEN, TOKEN, USER, MockUploads, ModelScopeHandler, Repository
from program import only_error


@pytest.fixture
def hub(tmp_path):
    server = MockUploads()
    server.env = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "home",
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": None,
        "HF_HUB_DISABLE_XET": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
    }
    yield server
    server.close()


@pytest.fixture
def modelscope(tmp_path):
    server = MockUploads(ModelScopeHandler)
    server.env = {
        "HOME": tmp_path / "home",
        "MODELSCOPE_ENDPOINT": server.url,
        "MODELSCOPE_API_TOKEN": None,
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # Its client would ask the cloud's metadata service.
        "no_proxy": "*",
    }
    yield server
    server.close()


def test_the_result_alone_goes_to_a_private_repository(make_job, hub):
    job = make_job(ranks=2, max_steps=2, save_strategy="steps", push_to_hub=True, overwrite_output_dir=True)
    job.output.mkdir()
    (job.output / "notes.json").write_text("mine")
    job.train(env=hub.env)
    repository = hub.repositories[f"{USER}/output"]
    assert repository.private
    assert {"README.md", "config.json", "model.safetensors", "tokenizer.json"} <= set(repository.files)
    assert not [name for name in repository.files if "/" in name or "notes" in name or "train" in name]
    assert all(content == (job.output / name).read_bytes() for name, content in repository.files.items())


def test_of_a_checkpoint_no_state_or_log_is_uploaded_and_an_export_replaces_it(shardfit, assets, hub, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}\n')
    flags = ["--model", assets.model("llama"), "--dataset", rows, "--output_dir", tmp_path / "out", "--max_steps", 1]
    flags += ["--template", "chatml", "--device", "cpu", "--report_to", "none"]
    target = ["--push_to_hub", "true", "--hub_model_id", "some-team/sums"]
    shardfit("sft", *flags, *target, "--use_hf", "true", env=hub.env)
    files = hub.repositories["some-team/sums"].files
    assert {"README.md", "adapter_config.json", "adapter_model.safetensors"} <= set(files)
    assert not [name for name in files if name.startswith(("shardfit", "args", "logging", "trainer"))]

    adapter = next(tmp_path.glob("out/v0-*/checkpoint-1"))
    shardfit("export", "--adapters", adapter, *target, "--use_hf", "true", env=hub.env)
    assert "model.safetensors" in files and "adapter_config.json" not in files
    shardfit("export", adapter, "--export_dir", tmp_path / "m", "--export_hub_model_id", "hf::some-team/m", env=hub.env)
    assert hub.repositories["some-team/m"].private


def test_a_public_repository_or_a_bad_token_is_refused_before_the_run(make_job, hub):
    hub.repositories["some-team/open"] = Repository(private=False)
    job = make_job(max_steps=1, push_to_hub=True, hub_model_id="some-team/open")
    assert "hub_private_repo" in only_error(job.train(env=hub.env, check=False))
    refused = job.train(env={**hub.env, "HF_TOKEN": "hf_anotherMadeUpToken"}, check=False)
    assert refused.returncode == 2 and "hf auth login" in only_error(refused) and "anotherMadeUp" not in refused.stderr
    assert not job.output.exists() and not hub.repositories["some-team/open"].files

    job.train("hub_private_repo=false", env=hub.env)
    assert "model.safetensors" in hub.repositories["some-team/open"].files


def test_a_failed_upload_leaves_the_result_and_says_where(make_job, hub):
    hub.is_full = True
    job = make_job(max_steps=1, push_to_hub=True)
    result = job.train(env=hub.env, check=False)
    assert result.returncode == 1 and f"safe in {job.output}" in only_error(result) and job.has_model()


def test_an_export_with_the_training_file_does_not_replace_the_runs_upload(shardfit, make_job, hub, tmp_path):
    job = make_job(max_steps=1, finetuning_type="lora", push_to_hub=True, hub_model_id="adapter")
    job.train(env=hub.env)
    export = ["export", job.file, f"adapter_name_or_path={job.output}"]
    shardfit(*export, f"export_dir={tmp_path / 'a'}", env=hub.env)
    shardfit(*export, f"export_dir={tmp_path / 'b'}", "export_hub_model_id=merged", env=hub.env)
    assert "model.safetensors" not in hub.repositories[f"{USER}/adapter"].files
    assert hub.repositories[f"{USER}/merged"].private and "config.json" in hub.repositories[f"{USER}/merged"].files


def test_a_users_script_stays_here_and_the_repositorys_other_files_stay_there(make_job, hub):
    job = make_job(max_steps=1, push_to_hub=True)
    model = job.own_copy("model_name_or_path")
    config = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoModel": "modeling_own.Own"}}
    (model / "config.json").write_text(json.dumps(config))
    code = {"modeling_own.py": "from .layers import Layer", "layers.py": "", "fetch.py": "TOKEN = 'mine'"}
    for name, text in code.items():
        (model / name).write_text(text)
    files = dict.fromkeys(["models/first/model.safetensors", "model-00001-of-00002.safetensors"], b"old")
    hub.repositories[f"{USER}/output"] = Repository(private=True, files=files)
    job.train(env=hub.env)
    assert {name for name in files if name.endswith(".py")} == {"modeling_own.py", "layers.py"}
    assert {name for name in files if "safetensors" in name} == {"model.safetensors", "models/first/model.safetensors"}


def test_an_adapters_rope_scaling_is_uploaded_and_goes_with_it(make_job, hub):
    job = make_job(max_steps=1, finetuning_type="lora", push_to_hub=True, hub_model_id="a/b", overwrite_output_dir=True)
    job.train('rope_scaling={"rope_type": "linear", "factor": 2}', env=hub.env)
    assert "shardfit_rope_scaling.json" in hub.repositories["a/b"].files
    job.train(env=hub.env)
    assert "shardfit_rope_scaling.json" not in hub.repositories["a/b"].files


def test_sft_uploads_privately_to_modelscope_and_an_export_replaces_it(shardfit, assets, modelscope, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"query": "a", "response": "b"}\n')
    flags = ["--model", assets.model("llama"), "--dataset", rows, "--output_dir", tmp_path / "out", "--max_steps", 1]
    flags += ["--template", "chatml", "--device", "cpu", "--report_to", "none"]
    target = ["--push_to_hub", "true", "--hub_model_id", "sums", "--hub_token", MODELSCOPE_TOKEN]
    result = shardfit("sft", *flags, *target, env=modelscope.env)
    assert MODELSCOPE_TOKEN not in result.stderr and "Upload Report" not in result.stdout + result.stderr
    (adapter,) = tmp_path.glob("out/*/checkpoint-1")
    repository = modelscope.repositories[f"{USER}/sums"]
    files = repository.files
    assert repository.private and {"README.md", "adapter_config.json", "adapter_model.safetensors"} <= set(files)
    assert not [name for name in files if name.startswith(("shardfit", "args", "logging", "trainer"))]
    assert all(content == (adapter / name).read_bytes() for name, content in files.items())

    shardfit("export", "--adapters", adapter, *target, env=modelscope.env)
    assert {"model.safetensors", "config.json"} <= set(files) and "adapter_config.json" not in files


def test_what_modelscope_would_publish_or_refuse_is_known_before_the_run(make_job, modelscope):
    modelscope.repositories["some-team/open"] = Repository(private=False)
    job = make_job(max_steps=1, push_to_hub=True, hub_model_id="ms::some-team/open")
    env = {**modelscope.env, "MODELSCOPE_API_TOKEN": MODELSCOPE_TOKEN}
    assert "modelscope login" in only_error(job.train(env=modelscope.env, check=False))
    assert "hub_private_repo" in only_error(job.train(env=env, check=False))
    assert "a branch that is there" in only_error(
        job.train("hub_private_repo=false", "hub_revision=b", env=env, check=False)
    )
    assert not job.output.exists()

    modelscope.is_full = True
    result = job.train("hub_private_repo=false", env=env, check=False)
    assert result.returncode == 1 and "`modelscope upload`" in only_error(result) and job.has_model()
