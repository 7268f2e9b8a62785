"""Models given by id. The hubs' clients do the transfers, so these tests are of what shardfit asks them for."""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import program
import tiny
from mock_hubs import COMMIT, ID, MockHub

NO_PYTHON = {"SHARDFIT_PYTHON": "/no/python"}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Client:
    """A job on the model ID, run in a home of its own, where both hubs' addresses lead to `hub`."""

    def __init__(self, job, hub):
        self.job, self.hub = job, hub
        self.home = job.folder / "home"
        self.cache = self.home / ".cache/huggingface/hub"
        self.runs = 0
        job.set(model_name_or_path=ID, max_steps=1)

    def run(self, command="preview", status=0, **variables):
        """Returns stderr."""
        self.hub.requests.clear()
        self.runs += 1
        self.job.set(output_dir=str(self.job.folder / f"output{self.runs}"))
        prefixes = ("HF_", "HUGGING", "TRANSFORMERS_", "MODELSCOPE_", "USE_", "XDG_")
        unset = {name: None for name in os.environ if name.startswith(prefixes)}
        ours = {"HOME": self.home, "HF_ENDPOINT": self.hub.url, "MODELSCOPE_ENDPOINT": self.hub.url, "no_proxy": "*"}
        # ModelScope's client would otherwise ask the cloud's metadata service for its region.
        ours |= {"HF_HUB_DISABLE_TELEMETRY": 1, "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false"}
        result = program.run(
            *self.job.arguments(command), env=unset | ours | variables, cwd=self.job.folder, check=False
        )
        assert result.returncode == status, result.stderr
        if status:
            program.only_error(result)
        return result.stderr

    def snapshot(self):
        return files_in(self.cache / f"models--{ID.replace('/', '--')}/snapshots" / self.hub.commit)


@pytest.fixture
def make_client(make_job):
    with contextlib.ExitStack() as stack:

        def make(model="llama"):
            job = make_job(model)
            hub = MockHub(files_in(Path(job.keys["model_name_or_path"])))
            return Client(job, stack.enter_context(contextlib.closing(hub)))

        yield make


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def dead_endpoint():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_a_folder_needs_no_python(make_job):
    program.run(*make_job().arguments("plan"), env=NO_PYTHON)


@pytest.mark.parametrize("model", ["llama", "biased"], ids=["one file", "shards"])
def test_only_training_fetches_weights_and_nothing_that_it_does_not_need(make_client, model):
    client = make_client(model)
    hub = client.hub
    hub.files |= {name: f"# {name}".encode() for name in ("modeling_own.py", "additional_chat_templates/rag.jinja")}
    wanted = dict(hub.files)
    hub.files |= dict.fromkeys(["README.md", "pytorch_model.bin", "consolidated.safetensors", "examples/run.py"], b"x")
    client.run("plan")
    assert hub.downloaded() == {name for name in wanted if "safetensors" not in name}
    assert f"Downloading the weights of {ID}" in client.run("train")
    assert client.snapshot() == wanted

    assert "Downloading" not in client.run("train")
    assert [request.file for request in hub.requests if request.file] == ["config.json"] and not hub.downloaded()


def test_pickled_weights_are_fetched_where_there_are_no_others(client, assets, tmp_path):
    tiny.pickle_weights(shutil.copytree(assets.model("llama"), tmp_path, dirs_exist_ok=True), shards=2)
    client.hub.files = files_in(tmp_path)
    client.run("train")
    assert client.snapshot() == client.hub.files


def test_the_pooling_of_an_embedding_model_is_fetched(client):
    names = ["modules.json", "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"]
    client.hub.files |= {name: json.dumps(name).encode() for name in names}
    client.run()
    assert client.hub.downloaded() >= set(names)


def test_a_new_commit_is_followed_and_a_named_one_is_not(client):
    client.run()
    client.hub.commit = "b2" * 20
    client.hub.files["config.json"] += b"\n"
    client.run()
    assert client.hub.downloaded() == {"config.json"}
    assert client.snapshot()["config.json"] == client.hub.files["config.json"]
    client.job.set(model_revision=COMMIT)
    client.run()
    assert not [request for request in client.hub.requests if request.file]


def test_offline_mode_reads_a_cache_that_transformers_filled(client, monkeypatch):
    assert "HF_HUB_OFFLINE" in client.run(status=2, HF_HUB_OFFLINE=1)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    for name in client.hub.files:
        hf_hub_download(ID, name, cache_dir=client.job.folder / "disk/hub", endpoint=client.hub.url, token=False)
    client.run("train", HF_HUB_OFFLINE=1, HF_HOME="$LARGE/disk", LARGE=client.job.folder)
    assert not client.hub.requests


def test_offline_mode_refuses_a_copy_that_is_known_to_lack_a_file(client):
    client.hub.files["modeling_own.py"] = b"# Never run."
    client.run()
    assert "HF_HUB_OFFLINE" in client.run("train", status=2, HF_HUB_OFFLINE=1)
    next(client.cache.rglob("modeling_own.py")).unlink()
    assert "without the model's code" in client.run(HF_HUB_OFFLINE=1)
    next(client.cache.rglob("tokenizer_config.json")).unlink()
    assert "HF_HUB_OFFLINE" in client.run(status=2, HF_HUB_OFFLINE=1)


def test_the_cache_serves_when_the_hub_does_not(client, dead_endpoint):
    client.run()
    client.run(HF_ENDPOINT=dead_endpoint)
    client.hub.faults = [lambda handler: handler.server.closing.wait()] * 9
    client.run(HF_HUB_ETAG_TIMEOUT=1)


def test_weights_that_the_disk_cannot_hold_are_not_fetched(client):
    client.hub.stated_sizes["model.safetensors"] = 2**60
    assert "Free some space" in client.run("train", status=1)
    assert "model.safetensors" not in client.hub.downloaded()


def test_a_rate_limit_is_waited_out(client):
    def limit(handler):
        handler.reply(429, {"RateLimit": '"resolvers";r=0;t=0'})

    client.hub.faults = [limit, limit]
    client.run()
    assert "tokenizer.json" in client.snapshot()


def test_a_token_is_sent_by_the_rules_of_the_client_and_never_shown(client):
    client.hub.token = "made-up-token"
    stored = client.cache.parent / "token"
    stored.parent.mkdir(parents=True)
    stored.write_text("made-up-token\n")
    assert "gated" in client.run(status=2, HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert {request.headers["Authorization"] for request in client.hub.requests} == {None}
    client.run()

    stored.unlink()
    shutil.rmtree(client.cache)
    client.job.set(hf_hub_token="made-up-token")
    assert "made-up-token" not in client.run()

    shutil.rmtree(client.cache)
    client.hub.faults = [lambda handler: handler.reply(400, {"X-Error-Message": "Bad token made-up-token"})] * 9
    printed = client.run(status=2, HF_ENDPOINT=client.hub.url.replace("//", "//user:made-up-password@"))
    assert "Bad token" in printed and "made-up" not in printed


@pytest.mark.parametrize("name", ["/no/model", "./model", "../a/b", "a/b/c", "model", "saves/model", "job.yaml"])
def test_a_wrong_path_is_refused_without_the_network(client, name):
    (client.job.folder / "saves").mkdir()
    client.job.set(model_name_or_path=name)
    error = client.run(status=2)
    assert name in error and "folder" in error
    assert not client.hub.requests


def test_an_id_can_be_told_from_a_path(client):
    (client.job.folder / "some-owner").mkdir()
    assert f"hf://{ID}" in client.run(status=2)
    client.job.set(model_name_or_path=f"hf://{ID}")
    client.run()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_name_or_path": "some-owner/other"}, "Check the spelling"),
        ({"model_revision": "v9"}, 'no revision "v9"'),
        ({"model_revision": "../up"}, "cannot be a revision"),
    ],
)
def test_an_unknown_model_or_revision_is_named(client, keys, words):
    client.job.set(**keys)
    assert words in client.run(status=2)


def test_a_repository_without_a_model_is_named(client):
    config = client.hub.files.pop("config.json")
    assert "has no config.json" in client.run(status=2)
    client.hub.commit = "b2" * 20
    client.hub.files["config.json"] = config
    del client.hub.files["model.safetensors"]
    assert "no weights" in client.run("train", status=2)


def test_a_shard_cannot_leave_the_snapshot(client):
    files = client.hub.files
    files["../escape"] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = b'{"weight_map": {"lm_head.weight": "../escape"}}'
    assert "not a file inside" in client.run("train", status=2)
    assert not list(client.job.folder.rglob("escape*"))


def test_modelscope_serves_when_asked_and_then_from_its_cache(client):
    wanted = dict(client.hub.files)
    client.hub.files["README.md"] = b"x"
    client.run("train", USE_MODELSCOPE_HUB=1)
    assert client.hub.downloaded() == set(wanted)
    assert all(request.path.startswith("/api/v1/") for request in client.hub.requests if request.file)

    assert "ModelScope's cache" in client.run()
    assert not client.hub.requests
    client.job.set(model_name_or_path=f"hf://{ID}")
    client.run()
    assert "tokenizer.json" in client.snapshot()


def test_a_copy_in_an_older_cache_of_modelscope_counts_only_with_its_weights(client, assets):
    copy = client.home / ".cache/modelscope/hub/models/some-owner/tiny-0___5"  # The layout of its older releases.
    shutil.copytree(assets.model("llama"), copy)
    assert "ModelScope's cache" in client.run() and not client.hub.requests
    (copy / "model.safetensors").unlink()
    client.run()
    assert "tokenizer.json" in client.snapshot()
