"""The command line. Each command has a file here, and is added to `application` below.

Every run imports all those files, so they import their logic with `lazy import`.
"""

import re
from typing import Annotated
lazy from importlib.metadata import version

import typer
from typer.core import TyperCommand

from sparkbuild import terminal
from sparkbuild.cli import (
    bench,
    build,
    check,
    completion,
    diff,
    doctor,
    export,
    images,
    import_,
    launch,
    lock,
    logs,
    models,
    new,
    patches,
    plan,
    prune,
    publish,
    published,
    recipes,
    rehearse,
    render,
    report,
    rollback,
    shell,
    status,
    stop,
    tune,
    upgrade,
    verify,
)
from sparkbuild.cli.options.command import Command
from sparkbuild.errors import INTERRUPTED, UsageError

NAME = "sparkbuild"
# In the order of the help.
COMMANDS = [
    *(recipes, new, check, import_, lock, upgrade, patches),
    *(build, verify, render, images, diff, shell, prune),
    *(launch, rehearse, plan, doctor, status, logs, stop, models, export),
    *(publish, published, rollback),
    *(bench, tune, report),
    completion,
]

application = typer.Typer(
    name=NAME,
    epilog="Example: sparkbuild build --recipe qwen35-122b",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # A plain traceback is the one to paste into a bug report.
)
for command in COMMANDS:
    for registered in command.app.registered_commands:
        if registered.cls is TyperCommand:
            registered.cls = Command
    application.add_typer(command.app)


def _show_version(asked: bool) -> None:
    if asked:
        terminal.result(f"{NAME} {version(NAME)}")
        raise typer.Exit


@application.callback()
def sparkbuild(
    context: typer.Context,
    show_version: Annotated[
        bool,
        typer.Option(
            "--version",
            description="Show the version and exit.",
            callback=_show_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """Build patched vLLM images for the DGX Spark, prove what is inside, and serve them."""
    # This runs before the command's own options are parsed, and so before their errors.
    context.ensure_object(list).append(context.invoked_subcommand)


def _as_usage_error(error: typer.TyperException, command_path: list[str]) -> UsageError:
    """Typer exports only the base class of its errors, which has nothing but its text."""
    message = error.format_message().replace(": Value error, ", ": ")  # pydantic's preamble.
    if similar := re.fullmatch(r"(.*) \(Possible options: (.*)\)", message):
        message = f"{similar[1]}. Did you mean {similar[2].replace(', ', ' or ')}?"
    return UsageError(message, f"See '{' '.join(command_path)} --help'.")


def run(words: list[str]) -> None:
    """Failures are raised, for `__main__` to print like any other."""
    completion.refuse_outdated_script()
    command_path = [NAME]  # The callback adds the command.
    try:
        exit_code = application(
            words or ["--help"], prog_name=NAME, standalone_mode=False, obj=command_path
        )
    except typer.TyperException as error:
        raise _as_usage_error(error, command_path) from None
    except typer.Abort:
        raise KeyboardInterrupt from None
    if exit_code == INTERRUPTED:  # Typer catches Ctrl-C, and returns this.
        terminal.notice("")  # Ends the line on which the terminal has echoed ^C.
        raise KeyboardInterrupt
