"""How far a long job has got, how long it has left, and the words for that."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

# The pace is that of the last half minute, or of the last steps if those are slower.
RECENT_SECONDS = 30
RECENT_READINGS = 40
SHORTEST_SECONDS = 2  # Any less says nothing of the pace.


class Reading(NamedTuple):
    time: float
    done: float
    total: float


class TimeLeft(NamedTuple):
    seconds: float
    is_all: bool  # False if more work follows, of a length that we do not know.

    def __str__(self) -> str:
        if self.seconds < 60:
            return "under a minute left" if self.is_all else ""
        # Up for an estimate and down for a lower limit, so that each stays true.
        minutes = math.ceil(self.seconds / 60) if self.is_all else int(self.seconds // 60)
        hours, minutes = divmod(minutes, 60)
        amount = f"{hours} h {minutes} min" if hours else f"{minutes} min"
        return f"{'about' if self.is_all else 'at least'} {amount} left"


UNKNOWN = TimeLeft(0, is_all=False)


class Job:
    """One thread may report on it while another draws it."""

    def __init__(self, title: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.title = title  # In the user's words, such as "Building the image".
        self.doing = ""
        self._clock = clock
        self._started = clock()
        self._readings: deque[Reading] = deque()
        self._span: tuple[Reading, Reading] | None = None  # The oldest of them, and the newest.
        self._is_all = True

    def measure(self, done: float, total: float, is_all: bool = True) -> None:
        """In any unit. Without `is_all`, more follows that `total` does not count."""
        newest = Reading(self._clock(), done, total)
        readings = self._readings
        if readings and done < readings[-1].done:  # It counts something else now.
            readings.clear()
        readings.append(newest)
        while len(readings) > RECENT_READINGS and newest.time - readings[0].time > RECENT_SECONDS:
            readings.popleft()
        self._span = readings[0], newest
        self._is_all = is_all

    @property
    def seconds(self) -> float:
        return self._clock() - self._started

    @property
    def share_done(self) -> float | None:
        if self._span is None:
            return None
        _, newest = self._span
        return min(newest.done / newest.total, 1) if newest.total else None

    @property
    def pace(self) -> float:
        """Units a second. 0 until it is known, and when the job has stalled."""
        if self._span is None:
            return 0
        oldest, newest = self._span
        seconds = newest.time - oldest.time
        return (newest.done - oldest.done) / seconds if seconds >= SHORTEST_SECONDS else 0

    @property
    def time_left(self) -> TimeLeft:
        pace = self.pace
        if self._span is None or not pace:
            return UNKNOWN
        _, newest = self._span
        end = newest.time + (newest.total - newest.done) / pace
        seconds = end - self._clock()
        if seconds < -RECENT_SECONDS:  # It is long overdue, so the estimate was wrong.
            return UNKNOWN
        return TimeLeft(max(seconds, 0), self._is_all)

    @property
    def status(self) -> str:
        return ", ".join(part for part in (self.doing, str(self.time_left)) if part)


def time_left_in_all(jobs: Sequence[Job], more_to_come: bool) -> TimeLeft:
    """The jobs run side by side, so the longest decides."""
    estimates = [job.time_left for job in jobs] or [UNKNOWN]
    is_all = not more_to_come and all(estimate.is_all for estimate in estimates)
    return TimeLeft(max(estimate.seconds for estimate in estimates), is_all)
