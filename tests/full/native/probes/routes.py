"""Ask every route of vLLM's own app without a key, and print those that let us in."""

import json
import re
import sys

from fastapi.testclient import TestClient
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
app = build_app(parser.parse_args(sys.argv[1:]), ("generate", "transcription", "embed", "classify"))
client = TestClient(app, raise_server_exceptions=False)
paths = {re.sub(r"\{.*?\}", "x", path) for path in [*app.openapi()["paths"], "/docs", "/metrics"]}
statuses = {
    f"{method} {path}": client.request(method, path, json={}).status_code
    for path in paths
    for method in ("GET", "POST", "OPTIONS")
}
with_key = client.get("/version", headers={"Authorization": "Bearer right"}).status_code
opened = sorted(route for route, status in statuses.items() if status != 401)
print(json.dumps({"routes": len(paths), "open": opened, "with_key": with_key}))
