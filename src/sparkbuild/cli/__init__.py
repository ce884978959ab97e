"""The command line: options and help only. Each command imports its code when it runs."""

import errno
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from sparkbuild import terminal
from sparkbuild.cli import images, measuring, registries, servers
from sparkbuild.cli.shared import BARE_VALUES
from sparkbuild.errors import INTERRUPTED, HostError, SparkbuildError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    help="Build patched vLLM images for the DGX Spark, prove what is inside, and serve from them.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.add_typer(images.app)
app.add_typer(registries.app)
app.add_typer(servers.app)
app.add_typer(measuring.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.result(f"sparkbuild {version('sparkbuild')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _file_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some disk space" if full else "Check that path and its permissions"
        raise HostError(str(error), f"{remedy}, then try again.") from None


def _interrupt(*_: object) -> None:
    """Once only: a second signal would cut short the removal of containers and partial files."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _with_bare_values(words: list[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    filled = []
    for word, following in zip(words[:end], [*words[1:], "-"], strict=False):
        filled += (
            [word, BARE_VALUES[word]] if word in BARE_VALUES and following[:1] == "-" else [word]
        )
    return [*filled, *words[end:]]


def main() -> None:
    # A recipe that we print is UTF-8, whatever the locale.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    try:
        with _file_errors_explained():
            app(_with_bare_values(sys.argv[1:]))
    except SparkbuildError as error:
        if "--json" in sys.argv and not terminal.printed_json:
            terminal.result_json(error.as_json())
        terminal.error(error)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
