"""What an image is made of, by name, from its plan or from its own records; and comparing two."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from packaging.utils import canonicalize_name
from pydantic import ValidationError

from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.layout import RECORDS
from sparkbuild.image.plan import INPUTS_LABEL, Plan, architecture_of, is_content_tag
from sparkbuild.recipe.lockfile import Lock
lazy from sparkbuild.engine import Engine, Image  # Slow to import, and recipes need none.
lazy from sparkbuild.image.build_log import NEEDS_QEMU, QEMU_REMEDY

SECTIONS = ("packages", "system_packages", "patches", "mods", "build", "serve")
IN_ORDER = ("patches", "mods")  # Another order can make another image.
ORDER = "(their order)"
LOCK = str(RECORDS / "lock.json")
MANIFEST = str(RECORDS / "manifest.json")
THIN_LAYER = "a thin layer"
SHOWN_AS_PACKAGES = ("wheels", "the lock")  # Among an image's inputs.
FINGERPRINT = re.compile("[0-9a-f]{16}")
LIST_PACKAGES = """
import importlib.metadata, json
found = reversed(list(importlib.metadata.distributions()))  # The first on the path counts.
print(json.dumps({each.name: each.version for each in found if each.metadata.get("Name")}))
"""


@dataclass(frozen=True)
class Entry:
    shown: str
    content: str = ""  # Tells apart two that are shown alike.


Section = dict[str, Entry]


@dataclass(frozen=True)
class Makeup:
    platform: str
    sections: dict[str, Section] = field(default_factory=dict)  # Only those that are known.


@dataclass(frozen=True)
class Difference:
    name: str
    change: str  # added, removed or changed
    a: str | None
    b: str | None


def _locked_packages(lock: Lock, platform: str) -> Section:
    wheels = lock.wheels[architecture_of(platform)]
    packages = {wheel.name: Entry(wheel.version, wheel.sha256) for wheel in wheels}
    for name, package in lock.git_packages.items():
        packages[name] = Entry(f"{package.version} at {package.commit[:12]}")
    return packages


def _from_inputs(inputs: Mapping[str, str], packages: Section) -> dict[str, Section]:
    sections: dict[str, Section] = {"packages": packages, "patches": {}, "mods": {}, "build": {}}
    for key, value in inputs.items():
        kind, _, name = key.partition(" ")
        is_fingerprint = FINGERPRINT.fullmatch(value)
        if kind == "patch":
            sections["patches"][name] = Entry(value)
        elif kind == "mod":
            sections["mods"][name] = Entry(value)
        elif kind == "package":
            if is_fingerprint:  # Or it is from git, and the lock has it.
                packages[name] = Entry(THIN_LAYER, value)
        elif key not in SHOWN_AS_PACKAGES:
            sections["build"][key] = Entry(value)
    return sections


def of_plans(plans: list[Plan]) -> Makeup:
    """The recipe's own image, and then any thin layers on it."""
    own, top = plans[0], plans[-1]
    inputs = top.inputs | {"base": own.base}
    return Makeup(own.platform, _from_inputs(inputs, _locked_packages(own.lock, own.platform)))


def _installed_packages(name: str, image: Image, engine: Engine) -> Section:
    """An image that we did not build has no records, so its own Python is asked."""
    # The shell gives a plain answer where there is no Python, and the engine would fail.
    command = ["sh", "-c", 'exec python3 -I -c "$1"', "sh", LIST_PACKAGES]
    with engine.container(image, command, files={}) as lines:
        said = list(lines)
    for line in said:
        if line.startswith("{"):
            versions = json.loads(line)
            return {canonicalize_name(each): Entry(str(versions[each])) for each in versions}
    last_words = " ".join(said[-2:])
    if re.search(NEEDS_QEMU, last_words):
        raise PrerequisiteError(f"this machine cannot run {name}", QEMU_REMEDY)
    raise PrerequisiteError(
        f"{name} has no records of ours, and its Python lists no packages: {last_words}",
        "Name an image that has python3.",
    )


def _inputs_of(image: Image, engine: Engine) -> dict[str, str]:
    """Thin layers give our image below them as their base. We want what that one lies on."""
    inputs: dict[str, str] = json.loads(image.labels.get(INPUTS_LABEL) or "{}")
    base = inputs.get("base", "")
    below = engine.image(base) if is_content_tag(base) else None
    if below and below.id != image.id:
        its_inputs = _inputs_of(below, engine)
        return its_inputs | inputs | {"base": its_inputs.get("base", base)}
    return inputs


def of_image(name: str, image: Image, engine: Engine) -> Makeup:
    records = engine.read_files(image, [LOCK, MANIFEST]) if image.labels.get(INPUTS_LABEL) else {}
    if len(records) < 2:
        return Makeup(image.platform, {"packages": _installed_packages(name, image, engine)})
    try:
        lock = Lock.model_validate_json(records[LOCK])
        system = json.loads(records[MANIFEST])["system_packages"]
    except ValidationError, ValueError, KeyError:
        remedy = "If a newer sparkbuild built it, upgrade this one."
        raise PrerequisiteError(f"the records in {name} cannot be read", remedy) from None
    sections = _from_inputs(_inputs_of(image, engine), _locked_packages(lock, image.platform))
    sections["system_packages"] = {package: Entry(version) for package, version in system.items()}
    return Makeup(image.platform, sections)


def _differences(a: Section, b: Section, by_content: bool) -> Iterator[Difference]:
    for name in sorted(a.keys() | b.keys()):
        if name not in a:
            yield Difference(name, "added", None, b[name].shown)
        elif name not in b:
            yield Difference(name, "removed", a[name].shown, None)
        else:
            old, new = a[name], b[name]
            contents_differ = bool(old.content and new.content) and old.content != new.content
            if old.shown != new.shown or (by_content and contents_differ):
                yield Difference(name, "changed", old.shown, new.shown)


def _other_order(a: Section, b: Section) -> Iterator[Difference]:
    in_a = [name for name in a if name in b]
    in_b = [name for name in b if name in a]
    if in_a != in_b:
        yield Difference(ORDER, "changed", ", ".join(in_a), ", ".join(in_b))


def compare(a: Makeup, b: Makeup) -> dict[str, list[Difference]]:
    """For each section that both know."""
    compared = {}
    for title in SECTIONS:
        if title not in a.sections or title not in b.sections:
            continue
        # On another platform, every compiled wheel is another file.
        by_content = title != "packages" or a.platform == b.platform
        compared[title] = list(_differences(a.sections[title], b.sections[title], by_content))
        if title in IN_ORDER:
            compared[title] += _other_order(a.sections[title], b.sections[title])
    return compared
