"""Models given by id, against a stand-in for the Hub on the loopback interface."""

import contextlib
import fcntl
import hashlib
import json
import shutil
import socket
import ssl
import subprocess
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, scan_cache_dir, try_to_load_from_cache

import program
import tiny

ID = "some-owner/tiny"
COMMIT = "a1" * 20
LARGE = "tokenizer.json"  # Served as large files are, so that `preview` is enough to test a transfer.

Request = namedtuple("Request", "method path name range authorization")


def checksum(name, content):
    if name == LARGE or name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As on the Hub, a large file redirects to another origin, and a small one to another path."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", send=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send])
        self.close_connection |= send is not None

    def do_GET(self):
        hub = self.server.hub
        parts = [unquote(part) for part in self.path.split("/")[1:]]
        kind = parts[0] if parts[0] in ("api", "content") else "resolve"
        name = "/".join(parts[{"api": 6, "content": 1, "resolve": 4}[kind] :])
        request = Request(self.command, self.path, name, self.headers["Range"], self.headers["Authorization"])
        self.server.requests.append(request)
        if faults := hub.faults.get((kind, name)):
            return faults.pop(0)(self)
        if kind == "content":
            return self.send_content(hub.files[name])
        if "/".join(parts[2:4] if kind == "api" else parts[:2]) != ID:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if parts[5 if kind == "api" else 3] not in (hub.branch, hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if kind == "api":
            listing = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(200, body=json.dumps(listing).encode())
        return self.redirect(hub, name)

    do_HEAD = do_GET

    def redirect(self, hub, name):
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        etag = checksum(name, hub.files[name])
        headers = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": f'"{etag}"', "Location": f"/content/{name}"}
        if len(etag) == 64:
            headers |= {"X-Linked-Size": len(hub.files[name]), "Location": f"{hub.storage.url}/content/{name}"}
        return self.reply(302, headers, b"Found")

    def send_content(self, content, send=None):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"X-Repo-Commit": self.server.hub.commit, "ETag": f'W/"{checksum("", content)}"'}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.reply(206 if start else 200, headers, content[start:], send)


class Server(ThreadingHTTPServer):
    def __init__(self, hub, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.requests = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class Hub:
    """`faults[kind, name]` lists functions that each answer one request in the handler's place."""

    def __init__(self, job, tls=None):
        self.job = job
        self.cache = job.folder / "home/hub"
        self.repository = self.cache / "models--some-owner--tiny"
        self.files = {path.name: path.read_bytes() for path in job.own_copy("model_name_or_path").iterdir()}
        self.branch, self.commit, self.token, self.faults = "main", COMMIT, None, {}
        self.closing = threading.Event()
        self.front, self.storage = Server(self, tls), Server(self, tls)
        job.set(model_name_or_path=ID, max_steps=1)

    def close(self):
        self.closing.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def environment(self, **changes):
        unset = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN"]
        unset += ["HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DOWNLOAD_TIMEOUT", "SSL_CERT_DIR"]
        unset += ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "MODELSCOPE_CACHE"]
        ours = {"HF_HOME": self.cache.parent, "HF_ENDPOINT": self.front.url, "no_proxy": "*"}
        return {**dict.fromkeys(unset), **ours, **changes}

    def start(self, command="preview", **variables):
        return program.started(*self.job.arguments(command), env=self.environment(**variables), cwd=self.job.folder)

    def run(self, command="preview", status=0, **variables):
        self.front.requests.clear()
        self.storage.requests.clear()
        with self.start(command, **variables) as process:
            result = program.finished(process)
        assert result.returncode == status, result.stderr
        return program.only_error(result) if status else result.stderr

    def snapshot(self):
        return {path.name: path.read_bytes() for path in (self.repository / "snapshots" / self.commit).iterdir()}

    def blob(self, name, suffix=""):
        return self.repository / "blobs" / (checksum(name, self.files[name]) + suffix)

    def ranges(self, name=LARGE):
        return [request.range for request in self.storage.requests if request.name == name]


@pytest.fixture
def make_hub(make_job):
    with contextlib.ExitStack() as stack:
        yield lambda model="llama", tls=None: stack.enter_context(contextlib.closing(Hub(make_job(model), tls)))


@pytest.fixture
def hub(make_hub):
    return make_hub()


@pytest.fixture
def dead_endpoint():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def busy(handler):
    handler.reply(503, {"Retry-After": 0})


def silent(handler):
    handler.server.hub.closing.wait()


@pytest.mark.parametrize("model", ["llama", "biased"], ids=["one file", "shards"])
def test_training_fetches_the_model_and_nothing_else(make_hub, model):
    hub = make_hub(model)
    wanted = dict(hub.files)
    hub.files |= dict.fromkeys(["README.md", "pytorch_model.bin", "consolidated.safetensors", "../escape"], b"x")
    assert f"Downloading {ID}" in hub.run("train")
    assert hub.snapshot() == wanted
    assert all(f"/{COMMIT}/" in request.path for request in hub.front.requests if "/resolve/" in request.path)


@pytest.mark.parametrize("command", ["plan", "preview"])
def test_only_training_fetches_weights(hub, command):
    hub.run(command)
    assert "config.json" in hub.snapshot()
    assert not [request for request in hub.front.requests if "safetensors" in request.name]


def test_a_cached_model_costs_one_request_and_a_pinned_one_none(hub):
    hub.run("train")
    hub.job.set(output_dir=str(hub.job.folder / "second"))
    assert "Downloading" not in hub.run("train")
    assert (len(hub.front.requests), len(hub.storage.requests)) == (1, 0)
    hub.job.set(model_revision=COMMIT)
    hub.run()
    assert not hub.front.requests


def test_huggingface_hub_reads_our_cache(hub):
    hub.run()
    for name in ("config.json", LARGE):
        assert hub.blob(name).samefile(hf_hub_download(ID, name, cache_dir=hub.cache, local_files_only=True))
    assert try_to_load_from_cache(ID, "added_tokens.json", cache_dir=hub.cache) is _CACHED_NO_EXIST
    scan = scan_cache_dir(hub.cache)
    assert ([repo.repo_id for repo in scan.repos], scan.warnings) == ([ID], [])


def test_we_read_the_cache_of_huggingface_hub(hub, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for name in hub.files:
        hf_hub_download(ID, name, cache_dir=hub.cache, endpoint=hub.front.url, token=False)
    hub.run("train")
    assert (len(hub.front.requests), len(hub.storage.requests)) == (1, 0)


def test_a_new_commit_fetches_only_what_changed(hub):
    hub.branch = "refs/pr/1"
    hub.job.set(model_revision=hub.branch)
    hub.run()
    hub.commit = "b2" * 20
    hub.files["config.json"] += b"\n"
    hub.run()
    assert {r.name for r in hub.front.requests + hub.storage.requests if r.method == "GET"} == {"", "config.json"}
    assert hub.snapshot()["config.json"] == hub.files["config.json"]
    assert (hub.repository / "refs/refs/pr/1").read_text() == hub.commit


def test_a_broken_or_stalled_transfer_resumes(hub):
    content = hub.files[LARGE]

    def stall(handler):
        handler.send_content(content, send=500)
        silent(handler)

    hub.faults["content", LARGE] = [lambda handler: handler.send_content(content, send=1000), busy, stall]
    hub.run(HF_HUB_DOWNLOAD_TIMEOUT=2)
    assert hub.ranges() == [None, "bytes=1000-", "bytes=1000-", "bytes=1500-"]
    assert hub.snapshot()[LARGE] == content


def test_a_transfer_that_keeps_failing_is_resumed_by_the_next_run(hub):
    hub.faults["content", LARGE] = [lambda handler: handler.send_content(hub.files[LARGE], send=1000)] + [busy] * 50
    assert "Run the command again to resume" in hub.run(status=1)
    assert LARGE not in hub.snapshot()
    hub.faults.clear()
    hub.run()
    assert hub.ranges() == ["bytes=1000-"]
    assert hub.snapshot()[LARGE] == hub.files[LARGE]


@pytest.mark.parametrize("left", ["good start", "bad start", "whole", "too long"])
def test_whatever_an_earlier_run_left_the_file_comes_out_right(hub, left):
    content = hub.files[LARGE]
    partial = hub.blob(LARGE, ".incomplete")
    partial.parent.mkdir(parents=True)
    starts = {"good start": content[:99], "bad start": b"?" * 99, "whole": content, "too long": content * 2}
    partial.write_bytes(starts[left])
    if left == "good start":  # From a server that ignores Range.
        hub.faults["content", LARGE] = [lambda handler: handler.reply(200, body=content)]
    hub.run()
    assert hub.snapshot()[LARGE] == content
    assert len(hub.ranges()) == {"good start": 1, "bad start": 2, "whole": 0, "too long": 1}[left]


@pytest.mark.parametrize("name", ["config.json", LARGE], ids=["git blob SHA-1", "SHA-256"])
def test_wrong_content_never_enters_the_cache(hub, name):
    hub.faults["content", name] = [lambda handler: handler.send_content(hub.files[name][::-1])] * 9
    assert "wrong checksum" in hub.run(status=1)
    assert not list(hub.repository.glob(f"blobs/{hub.blob(name).name}*"))


def test_a_blob_that_is_locked_is_waited_for_and_not_fetched_again(hub):
    path = hub.cache / ".locks" / hub.repository.name / hub.blob(LARGE, ".lock").name
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with hub.start() as process:
            assert any("waiting for another download" in line for line in process.stderr)
            hub.blob(LARGE).write_bytes(hub.files[LARGE])
            fcntl.flock(lock, fcntl.LOCK_UN)
            assert program.finished(process).returncode == 0
    assert not hub.ranges()
    assert hub.snapshot()[LARGE] == hub.files[LARGE]


def test_simultaneous_runs_share_one_download(hub):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(hub.start()) for _ in range(3)]
        assert [program.finished(process).returncode for process in processes] == [0, 0, 0]
    assert hub.ranges() == [None]


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = "made-up"
    assert "gated" in hub.run(status=2)
    assert "made-up" not in hub.run(HF_TOKEN="made-up")
    assert {request.authorization for request in hub.front.requests} == {"Bearer made-up"}
    assert {request.authorization for request in hub.storage.requests} == {None}
    shutil.rmtree(hub.cache)
    (hub.cache.parent / "token").write_text("made-up\n")
    hub.run()
    assert "stray characters" in hub.run(status=2, HF_TOKEN="made\r\nup: 1")


def test_offline_mode_makes_no_request(hub):
    assert "HF_HUB_OFFLINE" in hub.run(status=2, HF_HUB_OFFLINE=1)
    assert not hub.front.requests
    hub.run()
    hub.run(HF_HUB_OFFLINE=1)
    assert not hub.front.requests
    assert "model.safetensors" in hub.run("train", status=2, HF_HUB_OFFLINE=1)


def test_the_cache_serves_when_the_hub_does_not(hub, dead_endpoint):
    assert "cannot be reached" in hub.run(status=2, HF_ENDPOINT=dead_endpoint)
    hub.run()
    assert "cached copy" in hub.run(HF_ENDPOINT=dead_endpoint)
    for fault in (busy, silent, lambda handler: handler.reply(200, body=b"<html>Log in to this network</html>")):
        hub.faults["api", ""] = [fault] * 9
        assert "cached copy" in hub.run()
        assert len(hub.front.requests) == 1


@pytest.mark.parametrize("name", ["/no/model", "./model", "../a/b", "a/b/c", "model", "saves/model", "job.yaml"])
def test_a_wrong_path_is_refused_without_the_network(hub, name):
    (hub.job.folder / "saves").mkdir()
    hub.job.set(model_name_or_path=name)
    error = hub.run(status=2)
    assert name in error and "folder" in error
    assert not hub.front.requests


def test_an_id_can_be_told_from_a_path(hub):
    (hub.job.folder / "some-owner").mkdir()
    assert f"hf://{ID}" in hub.run(status=2)
    hub.job.set(model_name_or_path=f"hf://{ID}")
    hub.run()
    assert LARGE in hub.snapshot()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_name_or_path": "some-owner/other"}, "Check the spelling"),
        ({"model_revision": "v9"}, 'no revision "v9"'),
        ({"model_revision": "../up"}, "cannot be a revision"),
    ],
)
def test_an_unknown_model_or_revision_is_named(hub, keys, words):
    hub.job.set(**keys)
    assert words in hub.run(status=2)


@pytest.mark.parametrize("shards", [1, 3], ids=["one file", "shards"])
def test_pickled_weights_are_fetched_where_there_are_no_others(hub, assets, tmp_path, shards):
    tiny.pickle_weights(shutil.copytree(assets.model("llama"), tmp_path, dirs_exist_ok=True), shards)
    del hub.files["model.safetensors"]
    hub.files |= {path.name: path.read_bytes() for path in tmp_path.glob("pytorch_model*")}
    hub.run("train")
    assert hub.snapshot() == hub.files
    hub.job.set(output_dir=str(hub.job.folder / "second"))
    hub.run("train", HF_HUB_OFFLINE=1)


def test_other_tokenizer_files_and_the_models_code_are_fetched(hub):
    names = ["tokenizer.model", "ice_text.model", "qwen.tiktoken", "modeling_own.py", "tokenization_own.py"]
    hub.files |= {name: f"# {name}".encode() for name in names}
    wanted = dict(hub.files)
    hub.files |= dict.fromkeys(["examples/run.py", "../escape.py"], b"x")
    hub.run("train")
    assert hub.snapshot() == wanted


@pytest.mark.parametrize(
    ("variable", "layout"),
    [
        ("HOME", ".cache/modelscope/models/some-owner--tiny-0.5/snapshots/master"),
        ("HOME", ".cache/modelscope/hub/models/some-owner/tiny-0___5"),
        ("HOME", ".cache/modelscope/hub/some-owner/tiny-0___5"),
        ("MODELSCOPE_CACHE", "models/some-owner--tiny-0.5/snapshots/master"),
        ("MODELSCOPE_CACHE", "models/some-owner/tiny-0___5"),
        ("MODELSCOPE_CACHE", "hub/some-owner/tiny-0___5"),
    ],
)
def test_a_model_in_the_cache_of_modelscope_needs_no_network(hub, assets, tmp_path, variable, layout):
    shutil.copytree(assets.model("llama"), tmp_path / layout)
    hub.job.set(model_name_or_path=f"{ID}-0.5")
    hub.run(**{variable: tmp_path})
    assert not hub.front.requests


def test_the_cache_of_modelscope_serves_only_a_whole_copy_of_the_revision_asked_for(hub, assets, tmp_path):
    copy = shutil.copytree(assets.model("llama"), tmp_path / "models" / ID)
    assert "ModelScope" in hub.run("train", MODELSCOPE_CACHE=tmp_path)
    assert not hub.front.requests
    for keys in ({"model_revision": COMMIT}, {"model_revision": "main", "model_name_or_path": f"hf://{ID}"}):
        hub.job.set(**keys)
        hub.run(MODELSCOPE_CACHE=tmp_path)
        assert hub.front.requests
    (copy / "model.safetensors").unlink()
    hub.job.set(model_name_or_path=ID, output_dir=str(hub.job.folder / "second"))
    hub.run("train", MODELSCOPE_CACHE=tmp_path)
    assert hub.snapshot() == hub.files


LINK = {"X-Linked-Etag": "c" * 64, "X-Linked-Size": 5, "Location": "/content/config.json"}
MISBEHAVIOUR = {
    "commit": (("api", ""), 200, {}, b'{"sha": "../../escape", "siblings": []}', "gives the commit as"),
    "etag": (("resolve", LARGE), 302, LINK | {"X-Linked-Etag": "../../escape"}, b"", "no checksum"),
    "size": (("resolve", LARGE), 302, LINK | {"X-Linked-Size": -1}, b"", "no sensible size"),
    "other commit": (("resolve", LARGE), 302, LINK | {"X-Repo-Commit": "b2" * 20}, b"", "from commit"),
    "scheme": (("resolve", LARGE), 302, {"Location": "file:///no/such/file"}, b"", "not a secure web address"),
    "loop": (("api", ""), 302, {"Location": f"/api/models/{ID}/revision/main"}, b"", "redirects more than"),
    "flood": (("content", LARGE), 200, {}, bytes(1 << 20), "sends more of"),
    "range": (("content", LARGE), 206, {"Content-Range": "bytes 7-7/8"}, b"x", "another part"),
}


@pytest.mark.parametrize("case", MISBEHAVIOUR)
def test_a_server_is_not_taken_at_its_word(hub, case):
    where, status, headers, body, words = MISBEHAVIOUR[case]
    hub.faults[where] = [lambda handler: handler.reply(status, headers, body)] * 50
    assert words in hub.run(status=2)
    assert not list(hub.job.folder.rglob("escape*"))


def test_a_shard_cannot_leave_the_snapshot(hub):
    hub.files["../escape"] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"lm_head.weight": "../escape"}}'
    assert "not a file inside" in hub.run("train", status=2)
    assert not list(hub.job.folder.rglob("escape*"))


def test_a_download_that_cannot_fit_does_not_start(hub):
    size = shutil.disk_usage(hub.job.folder).free + 2**34
    if size > 2**40:
        pytest.skip("the disk has room for the largest file allowed")
    hub.faults["resolve", LARGE] = [lambda handler: handler.reply(302, LINK | {"X-Linked-Size": size})]
    assert "Free some space" in hub.run(status=1)
    assert not hub.storage.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_certificates_are_checked_against_the_named_bundle(make_hub, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    extension = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *extension, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = make_hub(tls=tls)
    assert "certificate cannot be verified" in hub.run(status=2)
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        hub.run(**{variable: certificate})
        assert LARGE in hub.snapshot()
        shutil.rmtree(hub.cache)
    hub.faults["resolve", LARGE] = [lambda h: h.reply(302, {"Location": hub.storage.url.replace("https", "http")})]
    assert "not a secure web address" in hub.run(status=2, SSL_CERT_FILE=certificate)
