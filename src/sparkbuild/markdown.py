"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def text(plain: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&~#!$]", r"\\\g<0>", " ".join(plain.split()))


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    grid = [headings, ["---"] * len(headings), *rows]
    return "\n".join([f"### {text(title)}", "", *(f"| {' | '.join(map(text, r))} |" for r in grid)])


def append(
    file: Path,
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    remark: str = "",
) -> None:
    """To a CI job's summary."""
    with file.open("a", encoding="utf-8") as summary:
        summary.write(f"{table(title, headings, rows)}\n\n{text(remark)}\n\n")
