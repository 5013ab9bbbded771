"""A loopback stand-in for the Hub's upload API."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.files, self.created = f"http://127.0.0.1:{self.server_port}", [], {}, None
        self.refuses_commits = False
        self.private = None  # until the repository exists
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        hub.requests.append(self.path)
        answer = {"url": f"{hub.url}/me/tiny", "commitUrl": f"{hub.url}/me/tiny/commit/0", "commitOid": "0"}
        if not self.path.endswith(("/create", "validate-yaml")) and "/me/tiny" not in self.path:
            return self.send_error(404)
        if hub.refuses_commits and "/commit/" in self.path:
            return self.send_error(403)
        if self.path.endswith("/create"):
            if hub.private is not None:
                return self.answer(answer, 409)
            hub.created = json.loads(body)
            hub.private = hub.created["visibility"] == "private"
        elif self.path.partition("?")[0] == "/api/models/me/tiny":
            answer = {"id": "me/tiny", "private": hub.private, "siblings": [{"rfilename": name} for name in hub.files]}
        elif "/preupload/" in self.path:
            answer["files"] = [
                file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
            ]
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
        self.answer(answer)

    def answer(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
