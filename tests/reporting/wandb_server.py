"""A W&B server on loopback, with the few answers that wandb 0.32 needs. The fields are those that its queries ask for.

It stores each line of history at the offset that the client gives.
"""

import gzip
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

PROJECT = {"id": "p", "name": "ltood", "entity": {"id": "e", "name": "team"}}


@dataclass
class StoredRun:
    config: str = "{}"
    summary: str = "{}"
    lines: dict = field(default_factory=dict)
    exit_code: int | None = None

    def curve(self, key):
        rows = (json.loads(self.lines[offset]) for offset in sorted(self.lines))
        return [row[key] for row in rows if key in row]


class WandbServer:
    """`respond` is for `tests.support.serving`. While `failure` holds a status, every request gets it."""

    def __init__(self):
        self.runs = defaultdict(StoredRun)
        self.views = {}
        self.failure = None
        self.refused = 0

    def respond(self, path, body):
        if self.failure:
            self.refused += 1
            return self.failure, b'{"errors": [{"message": "no"}]}', None
        if body.startswith(b"\x1f\x8b"):
            body = gzip.decompress(body)
        answer = {}
        if path.endswith("/file_stream"):
            self._stream(self.runs[path.split("/")[-2]], json.loads(body))
        elif path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            answer = {"data": self._graphql(operation, request.get("variables"))}
        return 200, json.dumps(answer).encode(), None

    def _stream(self, run, request):
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        run.exit_code = request.get("exitcode", run.exit_code)

    def _graphql(self, operation, variables):
        match operation:
            case "UpsertBucket":
                name = variables.get("name") or variables["id"]
                self.runs[name].config = variables.get("config") or self.runs[name].config
                return {"upsertBucket": {"bucket": self._bucket(name) | {"project": PROJECT}}}
            case "RunResumeStatus":
                name = variables["name"]
                return {"model": PROJECT | {"bucket": self._bucket(name) if name in self.runs else None}}
            case "View":
                found = [view for view in self.views.values() if view["name"] == variables["viewName"]]
                return {"project": {"allViews": {"edges": [{"node": view} for view in found]}}}
            case "UpsertView2":
                view = {"id": f"view{len(self.views)}"} | variables
                self.views[view["id"]] = view
                return {"upsertView": {"view": view}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":  # each table is one; a committed artifact needs no upload
                return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
            case "CreateRunFiles":
                return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _bucket(self, name):
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "displayName": name,
            "config": run.config,
            "summaryMetrics": run.summary,
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([run.lines[max(run.lines)]] if run.lines else []),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": {"1": [1]}}',
        }
