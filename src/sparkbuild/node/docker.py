"""A node's engine, through its own `docker`, which knows the user's context and rights."""

import http.client
import json
import os
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote

from sparkbuild.node import NodeError, agent

_asking = threading.Lock()


def _spawn(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, **options})
    except FileNotFoundError:
        raise NodeError(f"{command[0]} is not installed", f"Install {command[0]}.") from None


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block, or with the agent."""
    child = _spawn(command, **options)

    def end() -> None:
        child.kill()
        child.wait()

    with agent.finally_(end):
        yield child


def run(
    command: Sequence[str], env: Mapping[str, str] | None = None, given: str = ""
) -> tuple[int, str]:
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with running(command, env={**os.environ, **(env or {})}, **options) as child:
        output = child.communicate(given.encode())[0].decode(errors="replace").strip()
        return child.returncode, output


@cache
def _connection() -> tuple[http.client.HTTPConnection, subprocess.Popen[bytes]]:
    """One process for all questions: starting `docker` costs more than any of them."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = ["docker", "system", "dial-stdio"]
        child = _spawn(command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE)
    connection = http.client.HTTPConnection("docker")
    connection.sock, connection.auto_open = ours, False
    return connection, child


def api(path: str, method: str = "GET") -> Any:
    """The engine's answer, or None if it has no such thing."""
    with _asking:
        connection, child = _connection()
        try:
            connection.request(method, quote(path, safe="/?=&:@"))
            response = connection.getresponse()
            body = response.read()
        except (OSError, http.client.HTTPException):
            _connection.cache_clear()
            connection.close()
            if b"permission denied" in child.communicate()[1]:
                remedy = "Run 'sudo usermod -aG docker $USER' there, and log in again."
                raise NodeError("you may not use the Docker engine", remedy) from None
            raise NodeError("no Docker engine answers", "Install and start Docker.") from None
    if response.status == 404:
        return None
    answer = json.loads(body or "null")
    if response.status >= 400:
        raise NodeError(f"the Docker engine failed: {answer['message']}", "Try again.")
    return answer
