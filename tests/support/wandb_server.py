"""A loopback stand-in for the W&B server, and a reader of offline runs."""

import gzip
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "0123456789abcdef0123456789abcdef01234567"


class Server(ThreadingHTTPServer):
    """Answers just enough of the protocol for the real client to create, resume and stream runs."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs, self.views, self.down = {}, [], False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, query, variables):
        project = {"id": "1", "name": "sweeper", "entity": {"id": "1", "name": "team"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"history": {}, "summary": {}})
            run.update({key: value for key, value in variables.items() if value is not None})
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}, "inserted": True}}
        if "RunResumeStatus" in query:
            if (run := self.runs.get(variables["name"])) is None:
                return {"model": project | {"bucket": None}}
            tail = [json.dumps(run["history"][max(run["history"])])] if run["history"] else []
            counts = {"historyLineCount": len(run["history"]), "logLineCount": 0, "eventsLineCount": 0}
            state = {"summaryMetrics": json.dumps(run["summary"]), "historyTail": json.dumps(tail), "eventsTail": "[]"}
            return {
                "model": project
                | {
                    "bucket": {
                        "id": variables["name"],
                        "name": variables["name"],
                        "config": "{}",
                        "wandbConfig": '{"t": 1}',
                        **counts,
                        **state,
                    }
                }
            }
        if "upsertView" in query:
            self.views.append(json.loads(variables["spec"]))
            return {"upsertView": {"view": {"id": "1", "name": variables["name"]}, "inserted": True}}
        if "createArtifact(" in query:  # as if it had the table's content already
            sequence = {"latestArtifact": None}
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": sequence}}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {
            "viewer": {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}},
            "serverInfo": {"features": []},
        }

    def stream(self, name, body):
        run = self.runs[name]
        for file, chunk in (body.get("files") or {}).items():
            if file == "wandb-history.jsonl":
                run["history"].update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            elif file == "wandb-summary.json":
                run["summary"] = json.loads(chunk["content"][-1])
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.reply(b"")

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.down or not self.path.endswith(("graphql", "file_stream")):
            return self.reply(b"{}")
        body = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
        if self.path.endswith("file_stream"):
            return self.reply(json.dumps(self.server.stream(self.path.split("/")[-2], body)).encode())
        self.reply(json.dumps({"data": self.server.answer(body["query"], body.get("variables") or {})}).encode())

    def reply(self, content):
        self.send_response(503 if self.server.down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def offline_runs(study_folder, kind="trial"):
    """Each offline run's name, group, config, history and summary, read back by W&B's own tool."""
    runs = []
    for file in Path(study_folder).glob("wandb/**/*.wandb"):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        records = [json.loads(line) for line in lines]
        run, *_, latest = [record["run"] for record in records if "run" in record] * 2
        if run["job_type"] != kind:
            continue
        updates = [record["summary"].get("update", {}) for record in records if "summary" in record]
        runs.append(
            {
                "name": run["display_name"],
                "group": run["run_group"],
                "tags": latest.get("tags", []),
                "config": {name: value for name, value in run["config"]["update"].items() if name != "_wandb"},
                "history": [record["history"]["item"] for record in records if "history" in record],
                "summary": {name: value for update in updates for name, value in update.items()},
            }
        )
    return sorted(runs, key=lambda run: run["name"])
