"""Bulk data between nodes. The receiver listens once, and the sender proves itself by a token."""

import hmac
import io
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TypedDict

from sparkbuild.node import NodeError, agent, folder_files, layers, programs, top_layers

TOKEN_LENGTH = 32
CONNECT_SECONDS = 5
SECONDS_BETWEEN_REPORTS = 0.2

_listeners: dict[int, tuple[socket.socket, str]] = {}


class Route(TypedDict):
    host: str  # The receiver, for messages.
    address: str
    port: int
    token: str
    tunnel: list[str]  # A command whose stdin leads there, if no direct link does.


def listen(address: str) -> tuple[int, str]:
    server = socket.create_server((address, 0))
    port = server.getsockname()[1]
    token = secrets.token_hex(TOKEN_LENGTH // 2)
    _listeners[port] = server, token
    return port, token


def reaches(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), CONNECT_SECONDS):
        return True
    return False


def _shown_token(connection: socket.socket) -> bytes:
    """Shorter than a token if the caller hangs up or falls silent."""
    shown = b""
    with suppress(OSError):
        while len(shown) < TOKEN_LENGTH:
            more = connection.recv(TOKEN_LENGTH - len(shown))
            if not more:
                break
            shown += more
    return shown


@contextmanager
def _accepted(port: int) -> Iterator[IO[bytes]]:
    server, token = _listeners.pop(port)
    with server:
        while True:
            connection, _ = server.accept()
            connection.settimeout(CONNECT_SECONDS)
            if hmac.compare_digest(_shown_token(connection), token.encode()):
                break
            connection.close()
    connection.settimeout(None)
    with connection, connection.makefile("rb") as stream:
        yield stream


@contextmanager
def _opened(route: Route) -> Iterator[io.BufferedIOBase | IO[bytes]]:
    if not route["tunnel"]:
        connection = socket.create_connection((route["address"], route["port"]))
        with connection, connection.makefile("wb") as stream:
            yield stream
        return
    with programs.running(route["tunnel"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as ssh:
        assert ssh.stdin
        yield ssh.stdin
        ssh.stdin.close()
        if ssh.wait():
            raise _broken(route)


def _broken(route: Route) -> NodeError:
    forwarding = ", and that its sshd has AllowTcpForwarding" if route["tunnel"] else ""
    remedy = f"Check its link and its disk{forwarding}; then try again."
    return NodeError(f"the copy to {route['host']} broke off", remedy)


@contextmanager
def _sending(route: Route) -> Iterator[Callable[[bytes], None]]:
    """A function that sends bytes, and now and then tells the controller how many."""
    unreported = 0
    reported_at = 0.0

    def report() -> None:
        nonlocal unreported, reported_at
        agent.report([route["host"], unreported])
        unreported = 0
        reported_at = time.monotonic()

    def send(chunk: bytes) -> None:
        nonlocal unreported
        try:
            unreported += stream.write(chunk)
            stream.flush()
        except OSError:
            raise _broken(route) from None
        if time.monotonic() - reported_at > SECONDS_BETWEEN_REPORTS:
            report()

    with _opened(route) as stream:
        send(route["token"].encode())
        yield send
    report()


def send_files(route: Route, files: folder_files.Files) -> None:
    with _sending(route) as send:
        folder_files.write(files, send)


def receive_files(port: int, place: folder_files.FolderPlace, files: folder_files.Files) -> None:
    with _accepted(port) as stream:
        folder_files.read(stream, place, files)


def send_image(name: str, routes: list[tuple[int, Route]]) -> None:
    """Each route comes with the number of layers that its receiver has already."""
    with ExitStack() as stack:
        receivers = []
        for layers_held, route in routes:
            send = stack.enter_context(_sending(route))
            receivers.append((layers_held, send))
        layers.write(name, receivers)


def send_top_layers(name: str, routes: list[tuple[top_layers.Held, Route]]) -> None:
    """After `top_layers.export`. Each route comes with what its receiver has already."""
    with top_layers.exported(name) as top:
        for held, route in routes:
            with _sending(route) as send:
                for chunk in top_layers.archive(name, top, held):
                    send(chunk)


def receive_image(port: int) -> None:
    with _accepted(port) as stream:
        layers.read(stream)
