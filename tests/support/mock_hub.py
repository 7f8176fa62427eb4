"""The parts of the Hugging Face hub's HTTP API that a push and a load use, on loopback."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Holds one repository's `files`. It asks the client to send each file inside the commit."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.is_private = {}, None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            request = json.loads(body)
            if hub.is_private is None:
                hub.is_private = request.get("private") or request.get("visibility") == "private"
            self._send_json({"url": f"{hub.url}/{request['organization']}/{request['name']}"})
        elif "/preupload/" in path:
            options = {"uploadMode": "regular", "shouldIgnore": False}
            self._send_json({"files": [file | options for file in json.loads(body)["files"]]})
        elif "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            self._send_json(
                {"commitUrl": f"{hub.url}/owner/name/commit/{COMMIT}", "commitOid": COMMIT}
            )
        else:
            self._send_json({"warnings": [], "errors": []})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if "/resolve/" in path:
            content = hub.files.get(path.partition("/resolve/")[2].partition("/")[2])
            self._send_bytes(content or b"", 404 if content is None else 200)
        elif "/tree/" in path:
            self._send_json(
                [
                    {
                        "type": "file",
                        "path": name,
                        "size": len(content),
                        "oid": _hash_content(content),
                    }
                    for name, content in hub.files.items()
                ]
            )
        else:
            self._send_json({"id": "owner/name", "sha": COMMIT, "private": hub.is_private})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _send_json(self, value):
        self._send_bytes(json.dumps(value).encode(), 200)

    def _send_bytes(self, content, status):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", _hash_content(content))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _hash_content(content):
    return hashlib.sha1(content).hexdigest()
