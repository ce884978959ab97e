"""The one module that draws. Results go to stdout; progress, notices and errors to stderr."""

import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Self

# Slow to import, and many commands draw nothing.
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
lazy from rich.table import Column, Table
lazy from rich.text import Text

from sparkbuild.errors import Problem, RecipeError, SparkbuildError
from sparkbuild.progress import Job, time_left_in_all

# The glyph and the style of each part of a bar. The glyphs differ too, for a plain log.
BAR_LOOKS = (
    ("█", "blue"),
    ("▓", "magenta"),
    ("▒", "green"),
    ("▚", "yellow"),
    ("░", "white"),
    ("·", "dim"),  # Always that of the last part.
)

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # But for tabs and line feeds.

BAR_CELLS = 12
# Without a terminal: the seconds until the running jobs are first listed, and then between lists.
FIRST_LIST_SECONDS = 10
LATER_LIST_SECONDS = 60

_overview: Overview | None = None
printed_json = False  # So that an error after a result does not add a second document.


def result(text: str) -> None:
    print(text, flush=True)  # A foreground launch goes on for long after its result.


def result_json(value: object) -> None:
    global printed_json
    printed_json = True
    result(json.dumps(value, indent=2))


def notice(text: str) -> None:
    """It may quote a recipe, a log or a registry, none of which may steer the terminal."""
    plain = CONTROL_CHARACTERS.sub(" ", text)
    sys.stderr.write(f"{plain}\n")  # One write, so that threads cannot mix their lines.


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(*headings, box=None, pad_edge=False)
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        cells = [Text(cell) for cell in row]  # Or rich would read brackets as markup.
        grid.add_row(*cells)
    # In a pipe, one row stays one line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:
        console.print(grid)
    result("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def located(problem: Problem) -> str:
    text = f"{problem.file}:{problem.line}: {problem.message}. {problem.suggestion}".strip()
    return printable(text)


def notices(found: Iterable[Problem], kind: str = "notice") -> None:
    for problem in sorted(found, key=lambda each: (each.file, each.line)):
        notice(f"{kind}: {located(problem)}")


def _point_at(problem: Problem) -> None:
    notice(f"{problem.file}:{problem.line}:{problem.column}: {problem.message}")
    notice(f"    {problem.text}")
    if problem.column <= len(problem.text):
        notice(f"    {'^':>{problem.column}}")
    notice(f"    {problem.suggestion}\n")


def error(failure: SparkbuildError, about: str = "") -> None:
    if isinstance(failure, RecipeError):
        for problem in failure.problems:
            _point_at(problem)
    notice(f"error: {about}: {failure}" if about else f"error: {failure}")
    if failure.remedy:
        notice(failure.remedy)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few in order, and how many more there are."""
    in_order = sorted(map(str, names))
    named = ", ".join(in_order[:most])
    if len(in_order) > most:
        named += f" and {len(in_order) - most:,} more"
    return printable(named)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def size(count: int) -> str:
    return gigabytes(count) if count >= 1e9 else f"{count / 1e6:.2f} MB"


def gibibytes(count: float) -> str:
    return f"{count / (1 << 30):.1f} GiB"


def log_text(text: str, prefix: str = "") -> None:
    """A server's lines, as they come."""
    if prefix:
        # A newline at the very end starts no line.
        text = prefix + text[:-1].replace("\n", f"\n{prefix}") + text[-1:]
    sys.stdout.write(text)
    sys.stdout.flush()


def confirm(question: str) -> bool | None:
    """None when there is nobody to ask."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    sys.stderr.write(f"{question} [y/N] ")
    sys.stderr.flush()
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def bars(rows: Sequence[tuple[str, Sequence[tuple[str, float]]]], scale: float) -> None:
    """A stacked bar for each row, and a legend."""
    names: list[str] = []
    for _, parts in rows:
        names += [name for name, _ in parts]
    free_last = sorted(dict.fromkeys(names), key=lambda name: name == "free")
    looks = [*BAR_LOOKS[: len(free_last) - 1], BAR_LOOKS[-1]]
    look_of = dict(zip(free_last, looks, strict=True))

    console = Console(highlight=False)
    width = min(console.width, 100) - 10
    for title, parts in rows:
        bar = Text(f"{title:<9}")
        reached = 0.0
        drawn = 0
        for name, amount in parts:
            # Rounding the running total keeps the errors from adding up.
            reached += amount
            cells = round(reached / scale * width) - drawn
            glyph, style = look_of[name]
            bar.append(glyph * cells, style)
            drawn += cells
        console.print(bar)
    legend = [Text.assemble(look, f" {name}") for name, look in look_of.items()]
    console.print(Text(" " * 9) + Text("  ").join(legend))


def _bar(share: float | None) -> Text:
    if share is None:
        return Text()
    cells = int(share * BAR_CELLS)
    (done, done_style), (left, left_style) = BAR_LOOKS[0], BAR_LOOKS[-1]
    return Text.assemble((done * cells, done_style), (left * (BAR_CELLS - cells), left_style), "  ")


class Overview:
    """One display for jobs that run side by side: live rows on a terminal, else plain lines."""

    def __init__(self) -> None:
        self.more_to_come = False  # Jobs that have not started.
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._jobs: tuple[Job, ...] = ()  # Replaced whole, as another thread draws them.
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._drawing: ExitStack | None = None

    def _in_all(self, jobs: Sequence[Job]) -> str:
        if len(jobs) < 2 and not self.more_to_come:
            return ""
        left = str(time_left_in_all(jobs, self.more_to_come))
        return f"In all: {left}" if left else ""

    def _rows(self) -> Table:
        """Two lines for each job, so that a model's name and its figures fit in 80 columns."""
        jobs = self._jobs
        rows = Table.grid(Column(no_wrap=True))
        for each in jobs:
            elapsed = timedelta(seconds=int(each.seconds))
            rows.add_row(Text.assemble(printable(each.title), (f"  {elapsed}", "dim")))
            rows.add_row(Text.assemble("  ", _bar(each.share_done), printable(each.status)))
        if in_all := self._in_all(jobs):
            rows.add_row(Text(in_all, "bold"))
        return rows

    def _list_now_and_then(self) -> None:
        seconds = FIRST_LIST_SECONDS
        while not self._closed.wait(seconds):
            jobs = self._jobs
            lines = [f"{each.title}: {each.status or 'still going'}" for each in jobs]
            for line in filter(None, [*lines, self._in_all(jobs)]):
                notice(f"  {line}")
            seconds = LATER_LIST_SECONDS

    def _start_drawing(self) -> None:
        self._drawing = ExitStack()
        if self._live:
            console = Console(stderr=True)
            self._drawing.enter_context(
                Live(
                    console=console,
                    get_renderable=self._rows,
                    transient=True,
                    redirect_stdout=False,
                )
            )
        else:
            threading.Thread(target=self._list_now_and_then, daemon=True).start()

    def add(self, job: Job) -> None:
        with self._changing:
            if self._closed.is_set():
                return
            self._jobs += (job,)
            if self._drawing is None:  # Most launches have nothing to show.
                self._start_drawing()
        self.milestone(job, "started")

    def milestone(self, job: Job, text: str) -> None:
        """A terminal shows it in the job's row."""
        if not self._live:
            notice(f"  {job.title}: {text}")

    def remove(self, job: Job) -> None:
        with self._changing:
            self._jobs = tuple(each for each in self._jobs if each is not job)

    def close(self) -> None:
        with self._changing:
            self._closed.set()
            if self._drawing:
                self._drawing.close()


@contextmanager
def overview() -> Iterator[Overview]:
    """Within the block, all threads' jobs share one display."""
    global _overview
    if _overview:
        yield _overview
        return
    _overview = opened = Overview()
    try:
        yield opened
    finally:
        _overview = None
        opened.close()


@contextmanager
def job(title: str, says_done: bool = True) -> Iterator[Job]:
    """A row of the overview while the block runs."""
    running = Job(title)
    with overview() as display:
        display.add(running)
        try:
            yield running
        finally:
            display.remove(running)
    if says_done:
        notice(f"  {title}: done in {running.seconds:.0f} s")


class Stages:
    """A live row for each running stage on a terminal, and plain lines elsewhere.

    An overview hides the stages, and shows `job` under `title` in their place. With
    `own_outcomes`, what is given to `finished` suits any user, and is printed there too.
    """

    def __init__(self, title: str = "", own_outcomes: bool = False) -> None:
        self.job = Job(title)
        self._hidden = _overview is not None
        self._own_outcomes = own_outcomes
        self._live = sys.stderr.isatty() and not self._hidden
        self._shown = ExitStack()
        self._rows = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(min_width=26)),
            TimeElapsedColumn(),
            TextColumn(
                "{task.fields[line]}",
                "dim",
                markup=False,
                table_column=Column(ratio=1, no_wrap=True),
            ),
            console=Console(stderr=True),
            expand=True,
            transient=True,
        )
        self._running: dict[str, TaskID] = {}
        self._announced: set[str] = set()

    def __enter__(self) -> Self:
        if self._live:
            self._shown.enter_context(self._rows)
        elif self._hidden and self.job.title:
            self.job = self._shown.enter_context(job(self.job.title, not self._own_outcomes))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._shown.__exit__(kind, error, traceback)

    def working(self, name: str, line: str, milestone: bool = False) -> None:
        """Without a terminal, a stage speaks when it first has a line, and at milestones."""
        if name not in self._running:
            self._running[name] = self._rows.add_task(name, total=None, line="")
        self._rows.update(self._running[name], line=line)
        if self._live or self._hidden:
            return
        if milestone:
            notice(f"  {name}: {line}")
        elif line and name not in self._announced:
            self._announced.add(name)
            notice(f"  {name}: started")

    def finished(self, name: str, outcome: str) -> None:
        if name in self._running:
            self._rows.remove_task(self._running.pop(name))
            if outcome and (self._own_outcomes or not self._hidden):
                notice(f"  {name}: {outcome}")
