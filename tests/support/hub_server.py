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
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        hub.requests.append(self.path)
        answer = {"url": f"{hub.url}/me/tiny", "commitUrl": f"{hub.url}/me/tiny/commit/0", "commitOid": "0"}
        if not self.path.endswith(("/create", "validate-yaml")) and "/me/tiny/" not in self.path:
            return self.send_error(404)
        if hub.refuses_commits and "/commit/" in self.path:
            return self.send_error(403)
        if self.path.endswith("/create"):
            hub.created = json.loads(body)
        elif "/preupload/" in self.path:
            answer["files"] = [
                file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
            ]
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
