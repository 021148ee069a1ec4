"""As much of the Hub's HTTP interface as a push and a pull need, on this machine only."""

import base64
import hashlib
import json
import posixpath
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.downloads = {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


def tree_of(files):
    folders = {posixpath.dirname(path) for path in files} - {""}
    return [{"type": "directory", "path": path, "size": 0, "oid": COMMIT} for path in folders] + [
        {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for path, content in files.items()
    ]


class Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), "X_Repo_Commit": self.commit, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if "/paths-info/" in self.path:
            files = hub.repos[re.match(r"/api/datasets/([^/]+/[^/]+)", self.path)[1]]
            return self.reply([each for each in tree_of(files) if each["path"] in parse_qs(body.decode())["paths"]])
        if self.headers["Authorization"] != "Bearer hf_secret":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'me'}/{request['name']}"
            hub.repos.setdefault(name, {})
            return self.reply({"url": f"{hub.url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.repos[name][line["value"]["path"]]
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        path = re.sub("^(/api/models|/api/datasets|/datasets)", "", unquote(urlsplit(self.path).path))
        name, action, file = re.match(r"/([^/]+/?[^/]*)(?:/(\w+)/[^/]+/?(.*))?", path).groups()
        if name.startswith("status/"):
            return self.reply({"error": "refused"}, int(name[7:]), Retry_After=0)
        if name.startswith("gated/"):
            return self.reply({"error": "Access is restricted"}, 403, X_Error_Code="GatedRepo")
        if name not in self.server.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        files = self.server.repos[name]
        self.commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if action == "tree":
            below = [each for each in tree_of(files) if each["path"].startswith(file and f"{file}/")]
            is_recursive = "recursive=true" in self.path.lower()
            return self.reply([each for each in below if is_recursive or posixpath.dirname(each["path"]) == file])
        if action != "resolve":
            return self.reply({"id": name, "sha": self.commit, "siblings": [{"rfilename": each} for each in files]})
        if file not in files:
            return self.reply({"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound")
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(files[file][int(part[1]) : int(part[2]) + 1], 206)
        self.server.downloads += [file] * (self.command == "GET")
        return self.reply(files[file], ETag=f'"{hashlib.sha1(files[file]).hexdigest()}"')

    do_HEAD = do_GET
