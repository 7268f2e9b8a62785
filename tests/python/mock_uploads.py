"""Stand-ins for Hugging Face and ModelScope on the loopback interface, as much of them as an upload uses."""

import base64
import json
from dataclasses import dataclass, field

import mock_hubs

USER, TOKEN = "some-user", "hf_madeUpTokenThatMayWrite"
MODELSCOPE_TOKEN = "ms-made-up-token-that-may-write"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


class Handler(mock_hubs.Handler):
    def reply(self, status, headers=None, body=b""):
        self.command = "GET"  # So that the body is sent.
        super().reply(status, headers, body)

    def do_GET(self):
        _, _, _, owner, name, *rest = self.path.partition("?")[0].split("/")
        repository = self.server.repositories[f"{owner}/{name}"]
        if rest[:1] == ["auth-check"]:
            return self.reply(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401, body={})
        if rest:
            listed = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repository.files]
            return self.reply(200, body=listed)
        return self.reply(200, body={"id": f"{owner}/{name}", "private": repository.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply(200, body={})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, body={"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or USER}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, Repository(asked.get("private") or asked.get("visibility") == "private"))
            return self.reply(status, body={"url": f"{hub.url}/{name}"})
        _, _, _, owner, name, action, _ = self.path.partition("?")[0].split("/")
        if action == "preupload":
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.reply(200, body={"files": modes})
        if hub.is_full:
            return self.reply(400, body={"error": "The storage is full"})
        files = hub.repositories[f"{owner}/{name}"].files
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = {"commitUrl": f"{hub.url}/{owner}/{name}/commit/{mock_hubs.COMMIT}", "commitOid": mock_hubs.COMMIT}
        return self.reply(200, body=commit)


class ModelScopeHandler(Handler):
    def answer(self, data=None, status=200):
        self.reply(status, body={"Code": status, "Success": status == 200, "Message": "as asked", "Data": data or {}})

    def do_GET(self):
        if self.headers["Authorization"] != f"Bearer {MODELSCOPE_TOKEN}":
            return self.answer(status=401)
        path, _, query = self.path.partition("?")
        if path.endswith("/users/me"):
            return self.answer({"username": USER})
        repository = self.server.repositories.get("/".join(path.split("/")[4:6]))
        if not repository or ("Revision=" in query and "Revision=master" not in query):
            return self.answer(status=404)
        if path.endswith("/repo/files"):
            return self.answer({"Files": [{"Type": "blob", "Path": name} for name in repository.files]})
        return self.answer({"private": repository.private})

    def do_POST(self):
        hub, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/v1/models":
            name = f"{asked['Path']}/{asked['Name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, Repository(private=asked["Visibility"] == 1))
            return self.answer(status=status)
        if self.path.endswith("/objects/batch"):
            places = [
                {**blob, "actions": {"upload": {"href": f"{hub.url}/{blob['oid']}"}}} for blob in asked["objects"]
            ]
            return self.answer({"objects": places})
        if hub.is_full:
            return self.answer(status=400)
        files = hub.repositories["/".join(self.path.split("/")[5:7])].files
        for action in asked["actions"]:
            if action["action"] == "delete":
                del files[action["path"]]
            else:
                files[action["path"]] = hub.blobs.get(action["sha256"]) or base64.b64decode(action["content"])
        return self.answer()

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer()


class MockUploads(mock_hubs.MockHub):
    def __init__(self, handler=Handler):
        super().__init__({})
        self.RequestHandlerClass = handler
        self.repositories, self.blobs = {}, {}
        self.is_full = False
