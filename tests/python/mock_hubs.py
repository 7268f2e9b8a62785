"""Stand-ins for Hugging Face and ModelScope on the loopback interface, as much of them as their clients use."""

import hashlib
import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ID = "some-owner/tiny-0.5"
COMMIT = "a1" * 20

Request = namedtuple("Request", "method path file headers")  # `file` is the one that is asked for, if any.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        parts = [unquote(part) for part in address.path.split("/")[1:]]
        on_modelscope = parts[:2] == ["api", "v1"]
        file = parse_qs(address.query).get("FilePath", [""])[0] if parts[0] == "api" else "/".join(parts[4:])
        hub.requests.append(Request(self.command, address.path, file, self.headers))
        if hub.faults:
            hub.faults.pop(0)(self)
        elif on_modelscope:
            self.answer_as_modelscope(hub, "/".join(parts[3:5]), file)
        elif parts[0] == "api":
            self.answer_as_hugging_face(hub, "/".join(parts[2:4]), "".join(parts[5:6]), file)
        else:
            self.answer_as_hugging_face(hub, "/".join(parts[:2]), parts[3], file)

    do_HEAD = do_GET

    def answer_as_hugging_face(self, hub, repository, revision, file):
        if repository != ID:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not file:
            listed = [
                {"type": "file", "path": name, "size": hub.size_of(name), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            return self.reply(200, body=listed)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file not in hub.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        content = hub.files[file]
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(content).hexdigest()}
        return self.reply(200, headers | {"X-Linked-Size": hub.size_of(file)}, content)

    def answer_as_modelscope(self, hub, repository, file):
        if repository != ID:
            return self.reply(404, body={"Code": 404, "Message": "no such model"})
        if file:
            return self.reply(200, body=hub.files[file])
        listed = [
            {"Type": "blob", "Path": name, "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            for name, content in hub.files.items()
        ]
        return self.reply(200, body={"Code": 200, "Success": True, "Data": {"Files": listed}})


class MockHub(ThreadingHTTPServer):
    """Serves `files` as the model ID. Each function in `faults` answers one request in the handler's place."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit, self.token = files, COMMIT, None
        self.requests, self.faults = [], []
        self.stated_sizes = {}  # Where a file is said to be larger than it is.
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def size_of(self, name):
        return self.stated_sizes.get(name, len(self.files[name]))

    def downloaded(self):
        return {request.file for request in self.requests if request.method == "GET" and request.file}
