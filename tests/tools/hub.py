"""A stand-in for Hugging Face's hub on loopback, which the real client library talks to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_granted"


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # id -> revision -> file name -> bytes
        self.gated = set()
        self.fetched = []  # (id, file name)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        found = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?", self.path)
        model, route, revision, name = found.groups()
        if model not in hub.models:
            return self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        commits = {digest(each.encode()): files for each, files in hub.models[model].items()}
        commit = revision if revision in commits else digest((revision or "main").encode())
        if commit not in commits:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        files = commits[commit]
        if route == "tree":
            tree = [
                {"type": "file", "path": key, "size": len(data), "oid": digest(data)} for key, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if route != "resolve":
            info = {"id": model, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            return self.answer(200, json.dumps(info).encode())
        token = self.headers.get("Authorization")
        if model in hub.gated and token != f"Bearer {TOKEN}":
            return self.answer(403 if token else 401, **{"X-Error-Code": "GatedRepo"})
        hub.fetched.append((model, name))
        self.answer(200, files[name], **{"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
