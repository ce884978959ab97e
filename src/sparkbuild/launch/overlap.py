"""Running long legs side by side, so that the first failure stops them all.

The main thread runs a leg too. It is stopped as by Ctrl-C, so all that it calls cleans up as it
does then. The other legs wait for nodes, which are closed, or look at `stopping` as they go.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from sparkbuild import terminal
from sparkbuild.cluster.connection import Node, close_all

STOP_SIGNAL = signal.SIGUSR1
SECONDS_BETWEEN_SIGNALS = 0.1
SECONDS_TO_STOP = 2  # A leg that waits for the hub's answer is left behind after this.


class Stopped(BaseException):
    """Another leg has failed. Like KeyboardInterrupt, it passes the handlers of errors."""


def _is_after_ctrl_c() -> bool:
    handled = sys.exception()
    while handled is not None and not isinstance(handled, KeyboardInterrupt):
        handled = handled.__context__
    return handled is not None


class Overlap:
    """For one `run`, on the main thread."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.stopping = threading.Event()
        self._nodes = nodes
        self._legs: list[Future[None]] = []
        self._failures: list[BaseException] = []  # The first may be the cause of the rest.
        self._may_interrupt = True

    def run(self, own_leg: Callable[[], object]) -> None:
        """Until it and all the legs that it starts have ended. A failure closes the nodes."""
        with terminal.overview():
            try:
                self._lead(own_leg)
            except BaseException as failure:
                self._fail(failure)
            if self._failures:
                close_all(self._nodes)
                wait(self._legs, SECONDS_TO_STOP)
                raise self._failures[0]

    def _lead(self, own_leg: Callable[[], object]) -> None:
        try:
            own_leg()
            wait(self._legs)
        finally:
            self._may_interrupt = False

    def start(self, work: Callable[[], object]) -> Future[None]:
        # The handler stays afterwards. Without one, a signal that came late would end us.
        signal.signal(STOP_SIGNAL, self._interrupt)
        main_thread = threading.get_ident()
        leg: Future[None] = Future()

        def run_leg() -> None:
            try:
                work()
                leg.set_result(None)
            except BaseException as failure:
                self._fail(failure)
                leg.set_exception(failure)
            # Python misses a signal that comes just as the main thread starts to wait.
            while self._failures and self._may_interrupt:
                signal.pthread_kill(main_thread, STOP_SIGNAL)
                time.sleep(SECONDS_BETWEEN_SIGNALS)

        self._legs.append(leg)
        threading.Thread(target=run_leg, daemon=True).start()
        return leg

    def _fail(self, failure: BaseException) -> None:
        if not isinstance(failure, Stopped):
            self._failures.append(failure)
            self.stopping.set()

    def _interrupt(self, *_: object) -> None:
        """Once at most, and not after Ctrl-C: it would cut the cleaning up short."""
        if self._failures and self._may_interrupt and not _is_after_ctrl_c():
            self._may_interrupt = False
            raise Stopped
