"""A node's engine, through its own `docker`, which knows the user's context and rights."""

import http.client
import json
import socket
import subprocess
import threading
from functools import cache
from typing import Any
from urllib.parse import quote

from sparkbuild.node import NodeError, programs

_asking = threading.Lock()


class NoEngineError(NodeError):
    """As opposed to an engine that runs, and will not answer this user."""


@cache
def _connection() -> tuple[http.client.HTTPConnection, subprocess.Popen[bytes]]:
    """One process for all questions: starting `docker` costs more than any of them."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = ["docker", "system", "dial-stdio"]
        child = programs.spawn(command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE)
    connection = http.client.HTTPConnection("docker")
    connection.sock = ours
    connection.auto_open = False  # Once closed, it must not look for a host named docker.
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
            _, errors = child.communicate()
            if b"permission denied" in errors:
                remedy = "Run 'sudo usermod -aG docker $USER' there, and log in again."
                raise NodeError("you may not use the Docker engine", remedy) from None
            raise NoEngineError("no Docker engine answers", "Install and start Docker.") from None
    if response.status == 404:
        return None
    answer = json.loads(body or "null")
    if response.status >= 400:
        raise NodeError(f"the Docker engine failed: {answer['message']}", "Try again.")
    return answer
