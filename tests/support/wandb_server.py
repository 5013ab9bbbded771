"""A loopback stand-in for the W&B server, and a reader of offline runs."""

import gzip
import json
import ssl
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "0123456789abcdef0123456789abcdef01234567"


class Refusal(Exception):
    """An HTTP status and the server's message."""


class Server(ThreadingHTTPServer):
    """Answers just enough of the protocol for the real client to create, resume and stream runs."""

    daemon_threads = True

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.projects, self.views, self.down = defaultdict(dict), [], False
        self.runs = self.projects["team", "sweeper"]
        self.view_places = []
        self.received = []  # every request's path and body
        self.refused, self.refused_data = {}, {}  # a run's id to its Refusal
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def delete(self, name):
        del self.runs[name]
        self.refused[name] = Refusal(410, f"run {name} was previously created and deleted; try a new run id")

    def answer(self, query, variables):
        entity = variables.get("entity") or variables.get("entityName") or "team"
        place = entity, variables.get("project") or variables.get("projectName") or "sweeper"
        if "upsertBucket" in query and variables.get("id"):
            place = tuple(variables["id"].split("/")[:2])
        project = {"id": "1", "name": place[1], "entity": {"id": "1", "name": place[0]}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"].split("/")[2]
            if name in self.refused:
                raise self.refused[name]
            run = self.projects[place].setdefault(name, {"history": {}, "summary": {}})
            run.update({key: value for key, value in variables.items() if value is not None})
            id = "/".join((*place, name))
            bucket = {"id": id, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}, "inserted": True}}
        if "RunResumeStatus" in query:
            if (run := self.projects[place].get(variables["name"])) is None:
                return {"model": project | {"bucket": None}}
            tail = [json.dumps(run["history"][max(run["history"])])] if run["history"] else []
            counts = {"historyLineCount": len(run["history"]), "logLineCount": 0, "eventsLineCount": 0}
            state = {"summaryMetrics": json.dumps(run["summary"]), "historyTail": json.dumps(tail), "eventsTail": "[]"}
            return {
                "model": project
                | {
                    "bucket": {
                        "id": "/".join((*place, variables["name"])),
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
            self.view_places.append(place)
            return {"upsertView": {"view": {"id": "1", "name": variables["name"]}, "inserted": True}}
        if "createArtifact(" in query:  # as if it had the table's content already
            sequence = {"latestArtifact": None}
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": sequence}}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {
            "viewer": {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}},
            "serverInfo": {"features": []},
        }

    def stream(self, entity, project, name, body):
        if refusal := self.refused.get(name) or self.refused_data.get(name):
            raise refusal
        run = self.projects[entity, project][name]
        for file, chunk in (body.get("files") or {}).items():
            if file == "wandb-history.jsonl":
                run["history"].update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            elif file == "wandb-summary.json":
                run["summary"] = json.loads(chunk["content"][-1])
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.received.append(self.path.encode())
        self.reply(b"")

    def do_PUT(self):
        self.do_POST()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if raw[:2] == b"\x1f\x8b":
            raw = gzip.decompress(raw)
        self.server.received.append(self.path.encode() + b" " + raw)
        if self.server.down or not self.path.endswith(("graphql", "file_stream")):
            return self.reply(b"{}")
        body = json.loads(raw)
        try:
            if self.path.endswith("file_stream"):
                return self.reply(json.dumps(self.server.stream(*self.path.split("/")[-4:-1], body)).encode())
            self.reply(json.dumps({"data": self.server.answer(body["query"], body.get("variables") or {})}).encode())
        except Refusal as refusal:
            status, message = refusal.args
            self.reply(json.dumps({"errors": [{"message": message}]}).encode(), status)

    def reply(self, content, status=200):
        self.send_response(503 if self.server.down else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def self_signed(file):
    """A certificate for 127.0.0.1, with its key beside it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=127.0.0.1"
    files = ["-out", file, "-keyout", file.with_suffix(".key")]
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    return file


def offline_records(study_folder):
    """Each offline run's records, read back by W&B's own tool."""
    for file in Path(study_folder).glob("wandb/**/*.wandb"):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        yield [json.loads(line) for line in lines]


def offline_runs(study_folder, kind="trial"):
    """Each offline run's name, group, config, history and summary."""
    runs = []
    for records in offline_records(study_folder):
        run, *_, latest = [record["run"] for record in records if "run" in record] * 2
        if run["job_type"] != kind:
            continue
        updates = [record["summary"].get("update", {}) for record in records if "summary" in record]
        runs.append(
            {
                "name": run["display_name"],
                "project": run["project"],
                "group": run["run_group"],
                "tags": latest.get("tags", []),
                "config": {name: value for name, value in run["config"]["update"].items() if name != "_wandb"},
                "history": [record["history"]["item"] for record in records if "history" in record],
                "summary": {name: value for update in updates for name, value in update.items()},
            }
        )
    return sorted(runs, key=lambda run: run["name"])
