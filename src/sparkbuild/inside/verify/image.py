"""What the image says about itself, and how a check answers."""

import json
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from sparkbuild.formats import fatbin
from sparkbuild.formats.checks import EXPECTED
from sparkbuild.formats.layout import RECORDS, SITE
from sparkbuild.formats.patchfile import Patch, read_patch

Found = tuple[str, dict[str, Any]]  # A summary for people, and facts for programs.
MOST_NAMED = 8  # Of the faults or files in one message.
VLLM_LIBRARIES = ("vllm/_C*.so", "vllm/_moe_C*.so")


class Failed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def require_none(faults: Sequence[str]) -> None:
    message = "; ".join(faults[:MOST_NAMED])
    if len(faults) > MOST_NAMED:
        message += f"; and {len(faults) - MOST_NAMED} more"
    require(not faults, message)


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    require(result.returncode == 0, f"{command[0]} failed: {result.stderr.strip()[-500:]}")
    return result.stdout


@cache
def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def architecture() -> str:
    return str(read_json(EXPECTED)["architecture"])


def build() -> Any:
    return read_json(RECORDS / "recipe.json")["build"]


def lock() -> Any:
    return read_json(RECORDS / "lock.json")


def fork_hash(part: str) -> str | None:
    """Of a part of a tree, unless that is as in the release."""
    for tree in lock().get("trees", {}).values():
        if part not in tree.get("unchanged", ()) and part in tree["parts"]:
            digest: str = tree["parts"][part]
            return digest
    return None


def locked_versions() -> dict[str, str]:
    wheels = lock()["wheels"][architecture()]
    from_git = {name: each["version"] for name, each in lock().get("git_packages", {}).items()}
    return {wheel["name"]: wheel["version"] for wheel in wheels} | from_git


def patches() -> list[Patch]:
    return [read_patch(RECORDS / name) for name in build()["patches"]]


def has_patch(name: str) -> bool:
    return any(patch.name == name for patch in patches())


def capability() -> int:
    """Of the GPU that the image is for."""
    return int(build()["arch"][3:-1])  # 121 of sm_121f


def files_named(pattern: str, folder: Path) -> list[Path]:
    """Plain files at any depth. Under emulation, find is several times as fast as Python."""
    if not folder.is_dir():
        return []
    found = run("find", "-H", folder, "-name", pattern, "-type", "f", "-print0")
    return sorted(Path(name) for name in found.split("\0")[:-1])


@cache
def all_libraries() -> list[Path]:
    return files_named("*.so*", SITE)


def vllm_libraries() -> list[Path]:
    libraries: list[Path] = []
    for pattern in VLLM_LIBRARIES:
        libraries += SITE.glob(pattern)
    return libraries


def runnable_archs(library: Path) -> list[str]:
    """The arch of each distinct code in a library that this image's GPU can run, in order."""
    codes = set()
    for unit in fatbin.units(library):
        codes.update(unit)
    return sorted(code.arch for code in codes if code.runs_on(capability()))
