"""Giving each installed wheel the list of its importable names, top_level.txt, if it has none.

Transformers asks for those lists when it is imported. Where one is missing, Python works it out by
looking up every file of that wheel, which takes about a second in each process of a server.
"""

import csv
import inspect
from pathlib import Path


def _name_of(path: str) -> str:
    top, is_folder, _ = path.partition("/")
    return top if is_folder else inspect.getmodulename(top) or top


def _declare(folder: Path) -> None:
    listing = folder / "top_level.txt"
    record = folder / "RECORD"
    if listing.exists() or not record.is_file():
        return
    rows = [row for row in csv.reader(record.read_text("utf-8").splitlines()) if row]
    names = {_name_of(path) for path, *_ in rows}
    listing.write_text("".join(f"{name}\n" for name in sorted(names) if "." not in name), "utf-8")
    # So that it goes when the wheel is uninstalled.
    rows.append([f"{folder.name}/{listing.name}", "", ""])
    with record.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def declare_all(site: Path) -> None:
    for folder in site.glob("*.dist-info"):
        _declare(folder)
