"""A mock Hub server on the loopback interface.

with local_hub(tmp_path) as hub:
    (hub.add_repo("me/data") / "train.jsonl").write_text(...)
    ...  # huggingface_hub and datasets now talk to `hub`
"""

import base64
import hashlib
import json
import re
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets.config
import pytest
import transformers.utils.hub
import yaml
from huggingface_hub import HfFileSystem, constants, hf_api

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# Tokens of the user "me".
WRITE_TOKEN, READ_TOKEN = "hf_write", "hf_read"
_WRITE_ROUTE = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)/(?P<action>auth-check|branch|preupload|commit)/(?P<revision>[^/]+)"
)
_API_ROUTE = re.compile(
    r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)(/(?P<action>[^/]+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_FILE_ROUTE = re.compile(
    r"/((?P<kind>dataset)s/)?(?P<repo>[^/]+/[^/]+)/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
)


class LocalHub(ThreadingHTTPServer):
    """An HTTP server for the Hub's repository, file and commit endpoints.

    Attributes:
        requests: (method, path) of each request.
        bytes_sent: Bytes of files sent.
        status, file_status: If set, the status code of every response, or of every file response.
        ranges: Whether range requests are honoured.
        commit_status: If set, the status code of every commit response.
        failures: Index in `requests` -> a status code, "drop" (no response) or "truncate" (half of the body).
        private: Names of the models that only "me" can see.
        branches: (name, branch) -> (directory, commit), for a model's branches other than main.
    """

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.bytes_sent, self.lock = [], 0, threading.Lock()
        self.status, self.file_status, self.ranges, self.failures = None, None, True, {}
        self.repos, self.branches, self.private, self.commit_status = {}, {}, set(), None

    def add_repo(self, name, kind="dataset", commit=COMMIT, directory=None):
        """Serve `directory`, or a new directory, as a repository, and return its path."""
        directory = directory or self.root / kind / name
        directory.mkdir(parents=True, exist_ok=True)
        self.repos[kind, name] = directory, commit
        return directory

    def get_directory(self, name, branch="main"):
        """Return the directory of a model's branch."""
        return (self.repos["model", name] if branch == "main" else self.branches[name, branch])[0]

    def stop(self):
        """Shut down, so that connections are refused."""
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore clients that disconnect during a response."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        with hub.lock:
            self._failure = hub.failures.get(len(hub.requests))
            hub.requests.append((self.command, url.path))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if self._failure == "drop":
            return None
        if isinstance(self._failure, int):
            return self._send(self._failure)
        match = _API_ROUTE.fullmatch(url.path) or _FILE_ROUTE.fullmatch(url.path)
        if status := hub.status or (match and match["action"] == "resolve" and hub.file_status):
            return self._send(status)
        if url.path == "/api/validate-yaml":
            return self._validate_card(json.loads(body)["content"])
        if url.path == "/api/repos/create":
            return self._create_repo(json.loads(body))
        if write := _WRITE_ROUTE.fullmatch(url.path):
            return self._handle_write(
                write["repo"], write["action"], unquote(write["revision"]), url.query, body
            )
        if match and match["repo"] in hub.private and self._token not in (WRITE_TOKEN, READ_TOKEN):
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        if not match or (key := (match["kind"] or "model", match["repo"])) not in hub.repos:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        heads = {branch: head for (name, branch), head in hub.branches.items() if name == match["repo"]}
        heads["main"] = hub.repos[key]
        heads |= {head[1]: head for head in heads.values()}
        if (revision := unquote(match["revision"] or "main")) not in heads:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        directory, commit = heads[revision]
        path = directory / unquote(match["path"] or "")
        if not path.exists():
            return self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if match["action"] == "resolve":
            return self._send_file(path, commit)

        if match["action"] == "tree":
            recursive = "recursive=true" in url.query.lower()
            payload = [
                _describe_entry(directory, item)
                for item in sorted(path.rglob("*") if recursive else path.iterdir())
            ]
        elif match["action"] == "paths-info":
            names = parse_qs(body).get("paths", [])
            payload = [
                _describe_entry(directory, directory / name) for name in names if (directory / name).exists()
            ]
        else:
            files = [
                _describe_entry(directory, item) for item in sorted(directory.rglob("*")) if item.is_file()
            ]
            siblings = [{"rfilename": file["path"], "size": file["size"]} for file in files]
            payload = {"id": match["repo"], "sha": commit, "siblings": siblings}
            payload["private"] = match["repo"] in hub.private
        return self._send_json(payload)

    do_HEAD = do_POST = do_GET

    @property
    def _token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def _get_auth_error(self, name):
        if self._token not in (WRITE_TOKEN, READ_TOKEN):
            return 401
        return None if self._token == WRITE_TOKEN and name.startswith("me/") else 403

    def _validate_card(self, card):
        """Check only that the metadata is YAML. The real Hub also checks its schema."""
        try:
            yaml.safe_load(card.partition("\n---\n")[0] if card.startswith("---") else "")
        except yaml.YAMLError as error:
            return self._send_json({"errors": [{"message": str(error)}]}, 400)
        return self._send_json({})

    def _create_repo(self, request):
        hub, name = self.server, f"{request['organization'] or 'me'}/{request['name']}"
        if status := self._get_auth_error(name):
            return self._send(status)
        exists = ("model", name) in hub.repos
        if not exists:
            hub.add_repo(name, "model")
            if request.get("private") or request.get("visibility") == "private":
                hub.private.add(name)
        return self._send_json({"url": f"{hub.url}/{name}"}, 409 if exists else 200)

    def _handle_write(self, name, action, branch, query, body):
        hub, is_pr = self.server, "create_pr=1" in query
        if status := (not is_pr and self._get_auth_error(name)) or (action == "commit" and hub.commit_status):
            return self._send(status)
        if action == "branch":
            self._create_branch(name, branch)
        if action == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send_json({"files": [file | regular for file in json.loads(body)["files"]]})
        if action != "commit":
            return self._send_json({})

        if is_pr:
            self._create_branch(name, branch := "refs/pr/1")
        directory, commit = (
            hub.get_directory(name, branch),
            hashlib.sha1(f"{len(hub.requests)}".encode()).hexdigest(),
        )
        for operation in map(json.loads, body.splitlines()[1:]):
            path = directory / operation["value"]["path"]
            if operation["key"] == "deletedFile":
                path.unlink()
            else:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(operation["value"]["content"]))
        if branch == "main":
            hub.repos["model", name] = directory, commit
        else:
            hub.branches[name, branch] = directory, commit
        url = f"{hub.url}/{name}"
        payload = {"commitUrl": f"{url}/commit/{commit}", "commitOid": commit}
        return self._send_json(payload | {"pullRequestUrl": f"{url}/discussions/1"})

    def _create_branch(self, name, branch):
        hub = self.server
        directory = shutil.copytree(hub.get_directory(name), hub.root / "branches" / name / branch)
        hub.branches[name, branch] = directory, hub.repos["model", name][1]

    def _send_json(self, payload, status=200):
        self._send(status, json.dumps(payload).encode(), {"Content-Type": "application/json"})

    def _send_file(self, path, commit):
        size = path.stat().st_size
        headers = {"ETag": f'"{_get_object_id(path)}"', "X-Repo-Commit": commit}
        byte_range = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (
            (int(byte_range[1]), min(size, int(byte_range[2] or size) + 1)) if byte_range else (0, size)
        )
        if byte_range:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(end - start)
        if self.command != "HEAD":
            with self.server.lock:
                self.server.bytes_sent += len(self._apply_failure(content))
        self._send(206 if byte_range else 200, content, headers)

    def _send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(self._apply_failure(content))

    def _apply_failure(self, content):
        return content[: len(content) // 2] if self._failure == "truncate" else content

    def log_message(self, *_):
        pass


def _get_object_id(path):
    return hashlib.sha1(f"{path}{path.stat().st_mtime_ns}".encode()).hexdigest()


def _describe_entry(directory, path):
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": path.relative_to(directory).as_posix(),
        "size": path.stat().st_size,
        "oid": _get_object_id(path),
    }


@contextmanager
def record_sleeps():
    """Replace `time.sleep`, so that retries are immediate, and yield the list of requested delays."""
    delays = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", delays.append)
        yield delays


@contextmanager
def local_hub(root, token=""):
    """Point this process and its subprocesses at a new `LocalHub`, with empty caches and `token`."""
    hub = LocalHub(root)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(root / "home"),
        "HF_HUB_CACHE": str(root / "home" / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": token,
        "HUGGING_FACE_HUB_TOKEN": "",
        "HF_TOKEN_PATH": str(root / "home" / "token"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    settings = {
        constants: {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": environment["HF_HUB_CACHE"],
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": environment["HF_TOKEN_PATH"],
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        hf_api.api: {"endpoint": hub.url},
        transformers.utils.hub: {"_hf_api": None},  # a cached client keeps its endpoint
        datasets.config: {
            "HF_ENDPOINT": hub.url,
            "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
            "HF_DATASETS_CACHE": root / "home" / "datasets",
            "HF_HUB_OFFLINE": False,
            # These two would contact hosts other than the endpoint.
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        },
    }
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            for target, values in settings.items():
                for name, value in values.items():
                    patch.setattr(target, name, value)
            yield hub
    finally:
        HfFileSystem.clear_instance_cache()
        hub.stop()
