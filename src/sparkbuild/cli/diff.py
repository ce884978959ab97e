"""`diff`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Typer

from sparkbuild import terminal
from sparkbuild.cli.options import builds, common
lazy from sparkbuild.image import makeup
lazy from sparkbuild.launch import comparing

TITLES = {
    "packages": "Python packages",
    "system_packages": "Debian packages",
    "patches": "Patches",
    "mods": "Mods",
    "build": "Build settings",
    "serve": "Serving settings",
}
SIGNS = {"added": "+", "removed": "-", "changed": "~"}
LONGEST_VALUE = 100  # Characters. A chat template would fill the screen; --json has all of it.

app = Typer()


def _side(metavar: str) -> object:
    return Argument(
        metavar=metavar,
        description="A recipe, or an image's name:tag or ID.",
        autocompletion=common.complete_recipe,
    )


def _value(text: str | None) -> str:
    if not text:
        return '""'
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"


def _line(difference: makeup.Difference) -> str:
    a, b = difference.a, difference.b
    start = f"  {SIGNS[difference.change]} {difference.name}"
    is_fingerprint = makeup.FINGERPRINT.fullmatch(b or a or "")  # It would tell a reader nothing.
    if difference.change != "changed":
        return start if is_fingerprint else f"{start}: {_value(b if a is None else a)}"
    if is_fingerprint:
        return f"{start}: its files differ"
    if _value(a) == _value(b):
        return f"{start}: {_value(a)}, with other contents"
    return f"{start}: {_value(a)} -> {_value(b)}"


def _show(compared: dict[str, list[makeup.Difference]], one_sided: list[str]) -> None:
    lines = []
    for section, differences in compared.items():
        if differences:
            lines += [TITLES[section], *map(_line, differences)]
    summaries = {
        "The same": [section for section, differences in compared.items() if not differences],
        "Known for only one of them": one_sided,
    }
    for label, sections in summaries.items():
        if sections:
            lines.append(f"{label}: {', '.join(TITLES[section] for section in sections)}.")
    terminal.result("\n".join(map(terminal.printable, lines)))


@app.command(rich_help_panel="Images", epilog="Example: sparkbuild diff qwen35-122b mine.yaml")
def diff(
    a: Annotated[str, _side("A")],
    b: Annotated[str, _side("B")],
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    as_json: common.Json = False,
) -> None:
    """Say how two recipes or images differ in packages, patches, mods and settings."""
    first, second = comparing.sides([a, b], platform, base)
    compared = makeup.compare(first, second)
    one_sided = [
        section
        for section in makeup.SECTIONS
        if (section in first.sections) != (section in second.sections)
    ]
    if not as_json:
        _show(compared, one_sided)
        return
    document: dict[str, object] = {"a": a, "b": b, "same": not any(compared.values())}
    for section in makeup.SECTIONS:
        differences = compared.get(section)
        document[section] = None if differences is None else list(map(asdict, differences))
    terminal.result_json(document)
