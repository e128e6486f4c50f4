"""A hub on loopback that speaks as the real one does, with faults to order."""

import functools
import hashlib
import itertools
import json
import math
import os
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

PAGE = 4


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".gguf"))


@functools.cache
def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_hash(data)


def tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
    if is_large(name):
        entry["oid"] = git_hash(b"pointer")
        entry["lfs"] = {"oid": etag(name, data), "size": len(data), "pointerSize": 134}
    return entry


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def refuse(self, status, code):
        self.reply(status, b"no", {"X-Error-Code": code})

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        token = self.headers["Authorization"]
        hub.tokens[self.server is hub.storage].add(token)
        hub.uses[url.query] += parts[0] == "stored"
        if hub.uses[url.query] > hub.most_uses:
            return self.reply(403)
        if parts[0] == "stored":
            return self.send_file(hub, parts[1], "/".join(parts[2:]), {})
        api = parts[0] == "api"
        owner, model, verb, revision, *rest = parts[2:] if api else parts
        commit = hub.revisions.get(revision)
        hub.requests[verb] += 1
        if time.monotonic() < hub.limited_until[verb]:
            left = int(hub.limited_until[verb] - time.monotonic())
            return self.reply(429, b"wait", {"RateLimit": f'"resolvers";r=0;t={left}'})
        if token == "Bearer hf_expired":
            return self.reply(401, b"no", {"X-Error-Message": hub.expiry_message})
        if faults := hub.faults[verb]:
            return self.reply(faults.pop(0))
        if f"{owner}/{model}" != hub.model:
            return self.refuse(401, "RepoNotFound")
        if not commit:
            return self.refuse(404, "RevisionNotFound")
        if verb == "revision":
            return self.reply(200, json.dumps({"id": hub.model, "sha": hub.stale_commit or commit}).encode())
        if verb == "tree":
            return self.send_tree(hub, commit, url)
        if hub.gate and token != f"Bearer {hub.gate}":
            return self.refuse(403 if token else 401, "GatedRepo")
        self.resolve(hub, commit, "/".join(rest))

    do_HEAD = do_GET

    def send_tree(self, hub, commit, url):
        entries = [{"type": "directory", "path": "onnx", "size": 0, "oid": git_hash(b"")}]
        entries += [tree_entry(*file) for file in hub.commits[commit].items()]
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<{hub.link_url}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        page = json.dumps(entries[start : start + PAGE]).encode()
        self.reply(200, page, {"Link": link} if start + PAGE < len(entries) else {})

    def resolve(self, hub, commit, name):
        data, headers = hub.commits[commit].get(name), {"X-Repo-Commit": commit}
        if data is None:
            self.refuse(404, "EntryNotFound")
        elif is_large(name):
            headers |= {"X-Linked-Etag": f'"{etag(name, data)}"', "X-Linked-Size": len(data)}
            address = f"{hub.storage_url}/stored/{commit}/{quote(name)}?signed={next(hub.signatures)}"
            self.reply(302, b"moved", headers | {"Location": address})
        else:
            self.send_file(hub, commit, name, headers | {"ETag": f'W/"{etag(name, data)}"'})

    def send_file(self, hub, commit, name, headers):
        data = hub.commits[commit][name]
        if self.command == "HEAD":
            return self.reply(200, data, headers)
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, end = int(first), int(last) + 1 if last else None
        with hub.lock:
            hub.fetches.append((name, start))
            fault = hub.faults[name].pop(0) if hub.faults[name] else hub.fault_at(name, start, end)
        if isinstance(fault, int):
            return self.reply(fault)
        start, end = {"no ranges": (0, None), "other range": (start - 1, end)}.get(fault, (start, end))
        if start or end:
            headers["Content-Range"] = f"bytes {start}-{(end or len(data)) - 1}/{len(data)}"
        body = (data[::-1] if fault == "damage" else data + b"more" if fault == "pad" else data)[start:end]
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        sent = len(body) // 2 if fault in ("cut", "stall") else len(body)
        with hub.lock:
            hub.sent += sent
        self.reply(206 if start or end else 200, body[:sent], headers, len(body))
        if fault == "cut":
            self.close_connection = True
        if fault == "stall" and hub.proceed.wait(60):
            self.wfile.write(body[sent:])


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class Hub:
    model = "some-org/a.model"

    def __init__(self):
        self.front, self.storage = Server(self), Server(self)
        self.url = self.link_url = f"http://127.0.0.1:{self.front.server_port}"
        self.storage_url = f"http://localhost:{self.storage.server_port}"
        self.commits, self.revisions = {}, {}
        self.gate = self.stale_commit = None
        self.faults = defaultdict(list)  # what the next requests meet, by file or by the verb in the path
        self.fault_at = lambda name, start, end: None  # what a file's request meets when that list is empty
        self.requests, self.limited_until = Counter(), defaultdict(float)  # by the verb
        self.signatures, self.uses = itertools.count(), Counter()
        self.most_uses = math.inf  # after which an address in the storage expires
        self.expiry_message = "OAuth token has expired"
        self.lock = threading.Lock()
        self.sent = 0  # bytes of files
        self.proceed = threading.Event()  # ends a "stall"
        self.fetches = []  # (file, first byte)
        self.tokens = {False: set(), True: set()}  # by whether the storage saw them

    def publish(self, files, revision="main"):
        commit = git_hash(b"%d" % len(self.commits))
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def stop(self):
        self.proceed.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.stop()


@pytest.fixture
def cache(hub, tmp_path, monkeypatch):
    """An empty cache, in an environment that knows no hub but ours."""
    for name in list(os.environ):
        if name.startswith(
            ("HF_", "HUGGING", "TRANSFORMERS_", "XDG_", "YOKE_CACHE")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    return tmp_path / ".cache/huggingface/hub"
