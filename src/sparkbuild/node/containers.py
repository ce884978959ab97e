"""Our servers' containers on this node: starting, reading, asking and removing them."""

import http.client
import json
import os
import re
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sparkbuild.node import NodeError, agent, docker, storage
from sparkbuild.node.labels import DETAILS_LABEL, LABEL, Container
from sparkbuild.node.runtime.supervise import ENDED, ENDED_FILE, STARTED, STOPPED

KEY_VARIABLE = "VLLM_API_KEY"
SHORTEST_SECRET = 8
LONGEST_LINE = 1 << 20
SECONDS_TO_START = 120


def _is_held(found: dict[str, Any]) -> bool:
    """With --restart, a container outlives its server."""
    if found["State"] != "running" or " --hold " not in found["Command"]:
        return False
    return docker.run(["docker", "exec", found["Id"], "test", "-e", str(ENDED_FILE)])[0] == 0


def state(found: dict[str, Any]) -> str:
    """A new container is another launch's, about to start. An old one was left by a power cut."""
    if found["State"] == "created" and time.time() - found["Created"] < SECONDS_TO_START:
        return "starting"
    return "exited" if _is_held(found) else str(found["State"])


def ours() -> list[Container]:
    return [
        {
            "id": found["Id"],
            "deployment": found["Labels"][LABEL],
            "image": found["Image"],
            "state": state(found),
            "details": json.loads(found["Labels"][DETAILS_LABEL]),
        }
        for found in docker.api(f"/containers/json?all=1&filters={json.dumps({'label': [LABEL]})}")
    ]


def remove(container: str) -> None:
    # Through the CLI, so that a slow stop does not hold up other questions to the engine.
    docker.run(["docker", "stop", container])
    status, output = docker.run(["docker", "rm", "--force", "--volumes", container])
    if status and not re.search("No such container|already in progress", output):
        raise NodeError(f"cannot remove the container: {output}", "Try again.")


def start(
    argv: list[str], secrets: dict[str, str], folders: list[str], files: dict[str, str]
) -> str:
    """The container goes when the agent does, unless `release` is called."""
    for folder in folders:  # Left to the engine, they would belong to root.
        Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if not (file := Path(name)).exists():
            storage.write(file, text)
    with agent.making:
        status, output = docker.run(argv, secrets)
        # A container that was created and would not start has printed its ID too.
        container = "".join(re.findall(r"(?m)^[0-9a-f]{64}$", output)[:1])
        if container:
            agent.on_leaving(container, lambda: remove(container))
    if status:
        cause = re.sub(r"(?m)^((See|Run) 'docker run .*|[0-9a-f]{64})$", "", output).strip()
        raise NodeError(f"the container did not start: {cause}", "Run 'sparkbuild doctor'.")
    return container


def release(container: str) -> None:
    agent.keep(container)


def _secrets(container: str) -> dict[str, str]:
    if (found := docker.api(f"/containers/{container}/json")) is None:
        return {}
    names = json.loads(found["Config"]["Labels"].get(DETAILS_LABEL, "{}")).get("secrets", ())
    variables = (variable.partition("=") for variable in found["Config"]["Env"])
    return {name: value for name, _, value in variables if name in names and value}


def read_log(container: str, follow: bool, tail: int | None = None) -> str:
    """Report the log in whole lines, without secrets. Return when the container ended."""
    command = ["docker", "logs", f"--follow={follow}", f"--tail={'all' if tail is None else tail}"]
    # A short value is no secret, and masking it would ruin the lines that we read.
    secrets = [
        value
        for value in _secrets(container).values()
        if len(value) >= SHORTEST_SECRET and value not in ENDED + STARTED + STOPPED
    ]

    def report(lines: bytes) -> None:
        text = lines.decode(errors="replace")
        for secret in secrets:
            text = text.replace(secret, "***")
        if text:
            agent.report(text)

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with docker.running([*command, container], **options) as logs:
        assert logs.stdout
        pending = b""
        while chunk := os.read(logs.stdout.fileno(), 1 << 20):
            pending += chunk
            end = len(pending) if len(pending) > LONGEST_LINE else pending.rfind(b"\n") + 1
            report(pending[:end])
            pending = pending[end:]
        report(pending and pending + b"\n")
    found = docker.api(f"/containers/{container}/json")
    return str(found["State"]["FinishedAt"]) if found else ""


def run_to_end(argv: list[str], folders: list[str], files: dict[str, str]) -> int:
    """Report its log, and return its exit status."""
    container = start(argv, {}, folders, files)
    read_log(container, follow=True)
    status = docker.run(["docker", "wait", container])[1]
    remove(container)
    release(container)
    return int(status) if status.isdecimal() else 1


def execute(container: str, command: list[str], given: str) -> tuple[int, str]:
    status, output = docker.run(
        ["docker", "exec", "--interactive", container, *command], given=given
    )
    key = _secrets(container).get(KEY_VARIABLE, "")
    return status, output.replace(key, "***") if len(key) >= SHORTEST_SECRET else output


def ask(
    container: str, url: str, body: object = None, with_key: bool = True, timeout: float = 600
) -> tuple[int, Any]:
    """The server's status and answer, or 0 and why there is none. The key stays on this node."""
    parts = urlsplit(url)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname or "", parts.hostname or "")
    connection = http.client.HTTPConnection(host, parts.port, timeout=timeout)
    if parts.scheme == "https":
        # Its certificate is for the name that clients use, and we are on its own machine.
        unverified = ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(
            host, parts.port, timeout=timeout, context=unverified
        )
    headers = {"Content-Type": "application/json"}
    if with_key and (key := _secrets(container).get(KEY_VARIABLE)):
        headers["Authorization"] = f"Bearer {key}"
    try:
        content = None if body is None else json.dumps(body)
        connection.request("GET" if body is None else "POST", parts.path, content, headers)
        response = connection.getresponse()
        answer = response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        return 0, str(error)
    finally:
        connection.close()
    with suppress(ValueError):
        answer = json.loads(answer)
    return response.status, answer


def wait_until_healthy(container: str, url: str) -> None:
    while ask(container, f"{url}/health", with_key=False, timeout=5)[0] != 200:
        time.sleep(0.2)


def image_mentions(image: str, word: str, paths: list[str]) -> bool:
    command = ["docker", "run", "--rm", "--pull=never", "--network=none"]
    command += ["--entrypoint=grep", image]
    return docker.run([*command, "-rqswF", "--include=*.py", "-e", word, *paths])[0] != 1
