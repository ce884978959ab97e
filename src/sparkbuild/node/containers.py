"""Our servers' containers on this node: starting, reading, asking and removing them."""

import base64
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
from urllib.parse import SplitResult, urlsplit

from sparkbuild.node import NodeError, agent, docker, programs, storage
from sparkbuild.node.labels import DETAILS_LABEL, LABEL, Container
from sparkbuild.node.runtime.supervise import ENDED, ENDED_FILE, STARTED, STOPPED

KEY_VARIABLE = "VLLM_API_KEY"
UPLOAD = "file"  # A body with this field, in Base64, is sent as a form.
SHORTEST_SECRET = 8
LONGEST_LINE = 1 << 20
SECONDS_TO_START = 120
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _is_held(found: dict[str, Any]) -> bool:
    """With --restart, a container outlives its server."""
    if found["State"] != "running" or " --hold " not in found["Command"]:
        return False
    status, _ = programs.run(["docker", "exec", found["Id"], "test", "-e", str(ENDED_FILE)])
    return status == 0


def state(found: dict[str, Any]) -> str:
    """A new container is another launch's, about to start. An old one was left by a power cut."""
    if found["State"] == "created" and time.time() - found["Created"] < SECONDS_TO_START:
        return "starting"
    return "exited" if _is_held(found) else str(found["State"])


def ours() -> list[Container]:
    filters = json.dumps({"label": [LABEL]})
    return [
        {
            "id": found["Id"],
            "deployment": found["Labels"][LABEL],
            "image": found["Image"],
            "state": state(found),
            "details": json.loads(found["Labels"][DETAILS_LABEL]),
        }
        for found in docker.api(f"/containers/json?all=1&filters={filters}")
    ]


def remove(container: str) -> None:
    # Through the CLI, so that a slow stop does not hold up other questions to the engine.
    programs.run(["docker", "stop", container])
    status, output = programs.run(["docker", "rm", "--force", "--volumes", container])
    if status and not re.search("No such container|already in progress", output):
        raise NodeError(f"cannot remove the container: {output}", "Try again.")


def make_mounted(folders: list[str], files: dict[str, str]) -> None:
    for folder in folders:  # Left to the engine, they would belong to root.
        Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        file = Path(name)
        if not file.exists():
            storage.write(file, text)


def start(
    argv: list[str], secrets: dict[str, str], folders: list[str], files: dict[str, str]
) -> str:
    """The container goes when the agent does, unless `release` is called."""
    make_mounted(folders, files)
    with agent.making:
        status, output = programs.run(argv, secrets)
        # A container that was created and would not start has printed its ID too.
        printed_id = re.search(r"(?m)^[0-9a-f]{64}$", output)
        container = printed_id[0] if printed_id else ""
        if container:
            agent.on_leaving(container, lambda: remove(container))
    if status:
        cause = re.sub(r"(?m)^((See|Run) 'docker run .*|[0-9a-f]{64})$", "", output).strip()
        raise NodeError(f"the container did not start: {cause}", "Run 'sparkbuild doctor'.")
    return container


def release(container: str) -> None:
    agent.keep(container)


def _secrets(container: str) -> dict[str, str]:
    found = docker.api(f"/containers/{container}/json")
    if found is None:
        return {}
    details = json.loads(found["Config"]["Labels"].get(DETAILS_LABEL, "{}"))
    names = details.get("secrets", ())
    secrets = {}
    for variable in found["Config"]["Env"]:
        name, _, value = variable.partition("=")
        if name in names and value:
            secrets[name] = value
    return secrets


def read_log(container: str, follow: bool, tail: int | None = None) -> str:
    """Report the log in whole lines, without secrets. Return the time when the container ended."""
    last_lines = "all" if tail is None else tail
    command = ["docker", "logs", f"--follow={follow}", f"--tail={last_lines}", container]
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
    with programs.running(command, **options) as logs:
        assert logs.stdout
        pending = b""
        while chunk := os.read(logs.stdout.fileno(), 1 << 20):
            pending += chunk
            end = len(pending) if len(pending) > LONGEST_LINE else pending.rfind(b"\n") + 1
            report(pending[:end])
            pending = pending[end:]
        if pending:
            report(pending + b"\n")
    found = docker.api(f"/containers/{container}/json")
    return str(found["State"]["FinishedAt"]) if found else ""


def run_to_end(argv: list[str], folders: list[str], files: dict[str, str]) -> int:
    """Report its log, and return its exit status."""
    container = start(argv, {}, folders, files)
    read_log(container, follow=True)
    _, status = programs.run(["docker", "wait", container])
    remove(container)
    release(container)
    return int(status) if status.isdecimal() else 1


def execute(container: str, command: list[str], given: str) -> tuple[int, str]:
    status, output = programs.run(
        ["docker", "exec", "--interactive", container, *command], given=given
    )
    key = _secrets(container).get(KEY_VARIABLE, "")
    if len(key) >= SHORTEST_SECRET:
        output = output.replace(key, "***")
    return status, output


def _connection(url: SplitResult, timeout: float) -> http.client.HTTPConnection:
    host = url.hostname or ""
    host = LOOPBACK_FOR_WILDCARD.get(host, host)
    if url.scheme != "https":
        return http.client.HTTPConnection(host, url.port, timeout=timeout)
    # Its certificate is for the name that clients use, and we are on its own machine.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return http.client.HTTPSConnection(host, url.port, timeout=timeout, context=unverified)


def _form(fields: dict[str, str]) -> tuple[bytes, str]:
    boundary = os.urandom(16).hex()
    body = b""
    for name, value in fields.items():
        is_file = name == UPLOAD
        disposition = f'form-data; name="{name}"' + ('; filename="upload"' if is_file else "")
        body += f"--{boundary}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()
        body += (base64.b64decode(value) if is_file else value.encode()) + b"\r\n"
    return body + f"--{boundary}--\r\n".encode(), f"multipart/form-data; boundary={boundary}"


def _encoded(body: object) -> tuple[bytes, str]:
    """The bytes to send, and their media type."""
    if isinstance(body, dict) and UPLOAD in body:
        return _form(body)
    return json.dumps(body).encode(), "application/json"


def ask(
    container: str, url: str, body: object = None, with_key: bool = True, timeout: float = 600
) -> tuple[int, Any]:
    """The server's status and answer, or 0 and why there is none. The key stays on this node."""
    parts = urlsplit(url)
    connection = _connection(parts, timeout)
    content, media_type = _encoded(body)
    headers = {"Content-Type": media_type}
    key = _secrets(container).get(KEY_VARIABLE) if with_key else None
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        if body is None:
            connection.request("GET", parts.path, headers=headers)
        else:
            connection.request("POST", parts.path, content, headers)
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
    while True:
        status, _ = ask(container, f"{url}/health", with_key=False, timeout=5)
        if status == 200:
            return
        time.sleep(0.2)


def image_mentions(image: str, word: str, paths: list[str]) -> bool:
    command = ["docker", "run", "--rm", "--pull=never", "--network=none"]
    command += ["--entrypoint=grep", image, "-rqswF", "--include=*.py", "-e", word, *paths]
    status, _ = programs.run(command)
    return status != 1  # Only 1 says that the word is not there. An error proves nothing.
