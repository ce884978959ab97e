"""The command line: options and help only. Each command imports its code when it runs."""

from typing import Any

import click

from sparkbuild import terminal
from sparkbuild.cli import images, measuring, recipes, registries, servers
from sparkbuild.cli.shared import command
from sparkbuild.errors import UsageError

NAME = "sparkbuild"


@command(
    "sparkbuild completion bash >> ~/.bashrc",
    click.Argument(["shell"], type=click.Choice(["bash", "zsh", "fish"])),
)
def completion(shell: str) -> None:
    """Print the script that completes commands, options and recipes in a shell."""
    from click.shell_completion import get_completion_class

    writer: Any = get_completion_class(shell)
    terminal.result(writer(application, {}, NAME, "_SPARKBUILD_COMPLETE").source())


SECTIONS = {
    "Recipes": recipes.COMMANDS,
    "Images": images.COMMANDS,
    "Serving": servers.COMMANDS,
    "Publishing": registries.COMMANDS,
    "Measuring": measuring.COMMANDS,
    "Shell": [completion],
}


class _InSections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:10}", each.help or "") for each in commands])


application = click.version_option(
    None, "--version", package_name=NAME, message="%(prog)s %(version)s"
)(
    _InSections(
        NAME,
        [each for commands in SECTIONS.values() for each in commands],
        help="Build patched vLLM images for the DGX Spark, prove what is inside, and serve them.",
        epilog="Example: sparkbuild build --recipe qwen35-122b",
        context_settings={
            "help_option_names": ["-h", "--help"],
            "show_default": True,
            "max_content_width": 100,
        },
    )
)


def run(words: list[str]) -> None:
    try:
        application.main(words or ["--help"], NAME, standalone_mode=False)
    except click.UsageError as error:
        remedy = f"See '{error.ctx.command_path if error.ctx else NAME} --help'."
        raise UsageError(error.format_message(), remedy) from None
    except click.Abort:
        raise KeyboardInterrupt from None
