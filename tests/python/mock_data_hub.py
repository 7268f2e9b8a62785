"""A data set on stand-ins for Hugging Face and ModelScope, on the loopback interface."""

import hashlib
import os
from urllib.parse import parse_qs, unquote, urlsplit

from mock_hubs import Handler, MockHub, Request

DATA_ID = "some-owner/rows-2.5"


class DataHandler(Handler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        path, query = unquote(address.path), parse_qs(address.query)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        file = query.get("FilePath", [""])[0] or path.partition("/resolve/")[2].partition("/")[2]
        hub.requests.append(Request(self.command, path, file, self.headers))
        if f"/datasets/{DATA_ID}/" not in path + "/":
            return self.reply(404, {"X-Error-Code": "RepoNotFound"}, {"Code": 404, "Message": "no such data set"})
        if hub.token and file and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file:
            return self.send_file(hub, hub.files[file])
        if path.startswith("/api/v1/"):
            listed = [
                {"Type": "blob", "Path": name, "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            return self.reply(200, body={"Code": 200, "Success": True, "Data": {"Files": listed}})
        if "/tree/" in path or "/paths-info/" in path:
            names = [name for name in hub.files if name in form.get("paths", hub.files)]
            return self.reply(200, body=[{"type": "file", "path": n, "size": hub.size_of(n), "oid": n} for n in names])
        siblings = [{"rfilename": name} for name in hub.files]
        return self.reply(200, body={"id": DATA_ID, "sha": hub.commit, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    def send_file(self, hub, content):
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(content).hexdigest()}
        if wanted := self.headers["Range"]:
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            part = content[int(first) : int(last or len(content)) + 1]
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
            content = part
        hub.bytes_sent += len(content) * (self.command == "GET")
        self.reply(206 if wanted else 200, headers, content)


class MockDataHub(MockHub):
    def __init__(self, files, home):
        super().__init__(files)
        self.RequestHandlerClass = DataHandler
        self.bytes_sent = 0
        prefixes = ("HF_", "HUGGING", "MODELSCOPE_", "USE_", "XDG_")
        self.environment = {
            **{name: None for name in os.environ if name.startswith(prefixes)},
            "HOME": home,
            "SHARDFIT_CACHE": home / "cache",
            "HF_ENDPOINT": self.url,
            "HF_HUB_OFFLINE": None,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # Its client would ask the cloud's metadata service.
            "no_proxy": "*",
        }
