"""A stand-in for Hugging Face on loopback, which answers as its client expects the real one to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"
GOOD_TOKEN, EXPIRED_TOKEN, STRANGERS_TOKEN = "hf_good", "hf_expired", "hf_stranger"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.gated, self.private = {}, set(), set()  # name → folder; names; names
        self.troubles = {}  # the end of a path → a status, "cut" or "portal"
        self.downloads = []


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        trouble = next((what for end, what in hub.troubles.items() if path.endswith(end)), None)
        if trouble == "portal":
            return self.answer(200, b"<html>Sign in to the Wi-Fi</html>")
        if isinstance(trouble, int):
            return self.answer(trouble)
        asked = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+(?:/(.*))?)?.*", path)
        if not asked:
            return self.answer(404)
        is_api, name, verb, file = asked.groups()
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token == EXPIRED_TOKEN:
            return self.refuse(401, message="Invalid credentials in Authorization header")
        if name not in hub.models or (name in hub.private and token != GOOD_TOKEN):
            if token:
                return self.refuse(404, "RepoNotFound", "Repository not found")
            return self.refuse(401, message="Invalid username or password.")
        files = {path.name: path for path in hub.models[name].iterdir()}
        if is_api:
            return self.describe(name, verb, file, files)
        if name in hub.gated and token != GOOD_TOKEN:
            return self.refuse(403 if token else 401, "GatedRepo", "Access is restricted.")
        if file not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        content = files[file].read_bytes()
        hub.downloads += [file] * (self.command == "GET")
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        return self.answer(200, content, trouble == "cut", X_Repo_Commit=COMMIT, ETag=tag)

    do_HEAD = do_GET

    def describe(self, name, verb, subfolder, files):
        if subfolder:
            return self.refuse(404, "EntryNotFound")
        tree = [
            {"type": "file", "path": file, "size": path.stat().st_size, "oid": COMMIT}
            for file, path in files.items()
        ]
        model = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(tree if verb == "tree" else model).encode())

    def refuse(self, status, code="", message=""):
        self.answer(status, X_Error_Code=code, X_Error_Message=message)

    def answer(self, status, content=b"", is_cut=False, **headers):
        self.send_response(status)
        for header, value in {**headers, "Content_Length": str(len(content))}.items():
            if value:
                self.send_header(header.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"" if is_cut else content)

    def log_message(self, *_):
        pass
