"""Forked processes that run checks side by side, and how their answers reach the host."""

import fcntl
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from tempfile import TemporaryFile

from sparkbuild.formats.checks import RESULT_PREFIX

STDOUT, STDERR = 1, 2
LAST_LINES = 3


@cache
def _to_host() -> int:
    """Standard output as it was before any worker replaced its own."""
    return os.dup(STDOUT)


def answer(name: str, **result: object) -> None:
    line = f"\n{RESULT_PREFIX}{json.dumps({'name': name, **result})}\n"
    # A long line takes several writes. Closing the copy flushes it, and then frees the lock.
    with os.fdopen(os.dup(_to_host()), "w") as output:
        fcntl.lockf(output, fcntl.LOCK_EX)
        output.write(line)


class Worker:
    """What it prints is kept apart from the answers, to explain a crash."""

    def __init__(self, work: Callable[[], object], checks: Sequence[str]) -> None:
        self._checks = checks
        self._printed = TemporaryFile("w+", errors="replace")  # noqa: SIM115
        _to_host()
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            self._run(work)

    def _run(self, work: Callable[[], object]) -> None:
        status = 1
        try:
            os.dup2(self._printed.fileno(), STDOUT)
            os.dup2(self._printed.fileno(), STDERR)
            work()
            status = 0
        except BaseException:  # Such as a library's sys.exit.
            traceback.print_exc()
        finally:
            os._exit(status)  # Unloading torch would take seconds.

    def wait(self) -> None:
        """After a crash, fail all its checks. The host keeps the first answer for each."""
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        with self._printed as printed:
            printed.seek(0)
            last_words = " ".join(printed.read().splitlines()[-LAST_LINES:])
        if status == 0:
            return
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        summary = f"Python stopped before this check ended ({cause}). {last_words}"
        for name in self._checks:
            answer(name, passed=False, summary=summary.strip())
