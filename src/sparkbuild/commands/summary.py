"""A CI job's summary, in Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def _text(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&~#!$]", r"\\\g<0>", " ".join(text.split()))


def append(
    file: Path,
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    remark: str = "",
) -> None:
    table = [headings, ["---"] * len(headings), *rows]
    lines = [f"### {_text(title)}", "", *(f"| {' | '.join(map(_text, row))} |" for row in table)]
    with file.open("a", encoding="utf-8") as summary:
        summary.write("\n".join([*lines, "", _text(remark), "", ""]))
