"""Calling the functions of sparkbuild.node on any node, over one process or ssh connection each."""

import io
import itertools
import json
import sys
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from sparkbuild import paths, process
from sparkbuild.cluster import ssh
from sparkbuild.errors import HostError
from sparkbuild.node.agent import PREFIX

SECONDS_TO_CLEAN_UP = 30


class NodeLostError(HostError):
    """As opposed to a node that answers with an error."""


@dataclass(frozen=True)
class _Call:
    future: Future[Any]
    on_event: Callable[[Any], None] | None


@cache
def _package() -> bytes:
    """sparkbuild.node as node/bootstrap.py reads it: a line with the length, and then a zip."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sparkbuild/__init__.py", "")
        for path in paths.PACKAGE.glob("node/**/*.py"):
            archive.writestr(f"sparkbuild/{path.relative_to(paths.PACKAGE)}", path.read_bytes())
    return b"%d\n%b" % (content.tell(), content.getvalue())


def _agent_command(host: str, local: bool) -> list[str]:
    """The last argument is the seconds of silence after which the agent leaves; 0 is never."""
    arguments = ["-I", "-S", "-c", (paths.PACKAGE / "node/bootstrap.py").read_text()]
    if local:
        return [sys.executable, *arguments, "0"]
    return ssh.command(host, ["python3", *arguments, str(ssh.patience())])


class Node:
    def __init__(self, host: str) -> None:
        self.host = host
        self.local = ssh.is_this_machine(host)
        self._agent = process.start_detached(_agent_command(host, self.local))
        self._numbers = itertools.count()
        self._calls: dict[int, _Call] = {}  # Those that have not ended, by number.
        self._errors: deque[str] = deque(maxlen=3)  # The last lines that were not replies.
        self._lost: NodeLostError | None = None
        self._answered = False
        self._listening = True
        self._silent_beats = 0
        self._sending = threading.Lock()
        self._registering = threading.Lock()  # So that no call is added after the node is lost.
        self._send(_package())
        for task in (self._read_replies, self._beat):
            threading.Thread(target=task, daemon=True).start()

    def _send(self, data: bytes) -> None:
        assert self._agent.stdin
        # If the agent is gone, the reader says why.
        with self._sending, suppress(OSError, ValueError):
            self._agent.stdin.write(data)
            self._agent.stdin.flush()

    def _beat(self) -> None:
        """ssh's own keep-alives are not ours to set when it shares the user's connection."""
        while not self._lost:
            time.sleep(1)
            if self._listening and self._answered and not self.local:
                self._silent_beats += 1
            if self._silent_beats > ssh.patience():
                self._errors.append("it has stopped answering")
                self._agent.kill()
                self._give_up()
            # On a thread, because writing to a stalled connection blocks.
            threading.Thread(target=self._send, args=[b"\n"], daemon=True).start()

    def _deliver(self, reply: dict[str, Any]) -> None:
        self._answered = True
        call = self._calls[reply["call"]]
        future = call.future
        if future.done():
            return
        if "error" in reply:
            future.set_exception(HostError(f"{self.host}: {reply['error']}", reply["remedy"]))
        elif "result" in reply:
            future.set_result(reply["result"])
        elif call.on_event:
            try:
                call.on_event(reply["event"])
            except OSError as error:  # A full disk or a closed pipe, for the caller to hear of.
                future.set_exception(error)
        if "event" not in reply:
            del self._calls[reply["call"]]

    def _read_replies(self) -> None:
        for raw in self._agent.stdout or ():
            line = raw.decode(errors="replace").strip()
            # While a pager holds up our output, the silence is our own.
            self._listening = False
            self._silent_beats = 0
            if line.startswith(PREFIX):
                with suppress(ValueError):  # The last line of a broken connection.
                    self._deliver(json.loads(line.removeprefix(PREFIX)))
            elif line:
                self._errors.append(line)
            self._listening = True
        self._give_up()

    def _give_up(self) -> None:
        errors = " ".join(self._errors) or "its connection closed"
        what = f"lost {self.host}" if self._answered else f"cannot reach {self.host}"
        with self._registering:
            self._lost = NodeLostError(f"{what}: {errors[-500:]}", ssh.remedy(self.host, errors))
            waiting = list(self._calls.values())
        for call in waiting:
            with suppress(InvalidStateError):  # Its answer has just come.
                call.future.set_exception(self._lost)

    def stream[**Arguments, Result](
        self,
        on_event: Callable[[Any], None] | None,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Start a function on the node. Its arguments, events and result travel as JSON."""
        future: Future[Result] = Future()
        with self._registering:
            if self._lost:
                future.set_exception(self._lost)
                return future
            number = next(self._numbers)
            self._calls[number] = _Call(future, on_event)
        request = {
            "call": number,
            "module": function.__module__,
            "function": function.__name__,
            "args": args,
            "kwargs": kwargs,
        }
        self._send(f"{json.dumps(request)}\n".encode())
        return future

    def call[**Arguments, Result](
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        return self.stream(None, function, *args, **kwargs)

    def close(self) -> None:
        """The agent undoes what it has not been told to keep, and then exits."""
        assert self._agent.stdin
        with self._sending, suppress(OSError):
            self._agent.stdin.close()
        reached = self._answered or self.local
        process.finish(self._agent, SECONDS_TO_CLEAN_UP if reached else 0)


def results[Result](futures: Iterable[Future[Result]]) -> list[Result]:
    """All the results, or the first error as soon as it comes."""
    futures = list(futures)
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future in done:
            future.result()  # An error is raised here, before we wait for any other result.
    return [future.result() for future in futures]


def close_all(nodes: Sequence[Node]) -> None:
    with ThreadPoolExecutor(ssh.MOST_NODES) as pool:
        list(pool.map(Node.close, nodes))


@contextmanager
def connected(hosts: Sequence[str], with_this_machine: bool = False) -> Iterator[list[Node]]:
    with ThreadPoolExecutor(ssh.MOST_NODES) as pool:
        nodes = list(pool.map(Node, hosts))
    try:
        if with_this_machine and not any(node.local for node in nodes):
            nodes.append(Node(ssh.HERE))
        yield nodes
    finally:
        close_all(nodes)
