"""Checks of the image's files: its records, its packages, its patches and its system."""

import ctypes
import getpass
import hashlib
import io
import os
import platform
import shutil
import sysconfig
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.utils import canonicalize_name
from packaging.version import Version

from sparkbuild.formats import patching
from sparkbuild.formats.checks import EXPECTED
from sparkbuild.formats.layout import INSTALLED_TREES, MACHINES, RECORDS, SITE
from sparkbuild.formats.patchfile import parts, trees_for
from sparkbuild.formats.tree_hash import hash_of_hashes, record_of
from sparkbuild.inside.verify import fake_gpu, image
from sparkbuild.inside.verify.image import Found, require, require_none

MAIN_PACKAGES = ("vllm", "flashinfer-python", "torch")


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def records() -> Found:
    expected = image.read_json(EXPECTED)["records"]
    wrong = [name for name in expected if _digest(RECORDS / name) != expected[name]]
    require_none([f"{RECORDS / name} is missing or is not this recipe's" for name in wrong])
    manifest = image.read_json(RECORDS / "manifest.json")
    base = manifest["base"]
    origin = f"{base['reference']} ({base['digest'] or 'digest unknown'})"
    return f"carries this recipe, lock and patches; built on {origin}", manifest


def versions() -> Found:
    installed = defaultdict(set)
    for distribution in metadata.distributions():
        installed[str(canonicalize_name(distribution.name))].add(distribution.version)
    locked = image.locked_versions()
    faults = []
    for name, version in locked.items():
        if {Version(each) for each in installed[name]} != {Version(version)}:
            present = " and ".join(sorted(installed[name])) or "missing"
            faults.append(f"{name} is {present}, locked at {version}")
    added = {name: max(found) for name, found in installed.items() if name not in locked}
    flashinfer = locked.get("flashinfer-python")
    for name, version in added.items():
        is_companion = name.startswith(("flashinfer-cubin", "flashinfer-jit-cache"))
        if is_companion and Version(version).public != flashinfer:
            faults.append(f"{name} {version} disagrees with flashinfer-python {flashinfer}")
    require_none(faults)

    main = [f"{name} {locked[name]}" for name in MAIN_PACKAGES if name in locked]
    summary = f"{len(locked)} packages equal the lock ({', '.join(main)})"
    if added:
        summary += f"; also installed: {', '.join(added)}"
    return summary, {"added": added}


def _patched_files() -> set[str]:
    """Relative to SITE."""
    files = set()
    for patch in image.patches():
        for tree in set(patch.trees) & set(INSTALLED_TREES):
            for name in patching.changed_paths(patch, SITE):
                files.add(str(Path(INSTALLED_TREES[tree], name)))
    return files


def _changed_files(project: str, patched: set[str]) -> list[str]:
    """Those that are not as in the project's locked tree, though no patch touches them."""
    tree = image.lock()["trees"][project]
    digest = tree["parts"][project]
    record = record_of(SITE, digest)
    hashes = image.read_json(record) if record.is_file() else {}
    require(hash_of_hashes(hashes) == digest, f"{project} is not the locked tree")
    hashes |= dict.fromkeys(tree.get("removed", ()))  # None is the digest of an absent file.
    return [name for name in hashes if name not in patched and _digest(SITE / name) != hashes[name]]


def forks() -> Found:
    """The `kernels` and `source` checks read the compiled parts' hashes from the binaries."""
    trees = image.lock()["trees"]
    patched = _patched_files()
    summaries = []
    for project, origin in image.read_json(RECORDS / "recipe.json")["sources"].items():
        place = origin.get("git") or origin.get("url") or origin["path"]
        revision = origin["commit"] or trees[project]["parts"][project]
        summary = f"{project} is {place} at {revision}"
        if project != "cutlass":  # Its tree exists only while compiling.
            changed = _changed_files(project, patched)
            if not image.build()["mods"]:
                require_none([f"{name} is not as in {place}" for name in changed])
            if changed:
                summary += f", where mods changed {', '.join(changed[: image.MOST_NAMED])}"
        summaries.append(summary)
    commits = {name: tree.get("commit") for name, tree in trees.items()}
    return "; ".join(summaries), {"commits": commits}


def patches() -> Found:
    faults = []
    present = []
    for tree, subfolder in INSTALLED_TREES.items():
        if tree not in trees_for(image.build()["strategy"]):
            continue
        series = parts(image.patches(), tree)
        with TemporaryDirectory() as scratch:

            def read(name: str, folder: Path = SITE / subfolder) -> bytes:
                return (folder / name).read_bytes()

            patching.copy_needed(series, read, Path(scratch))
            # Last first, because a later patch may change an earlier one's lines.
            for patch in reversed(series):
                if absence := patching.take_out(patch, Path(scratch)):
                    faults.append(f"{patch.name} is not in {tree}: {absence}")
                present.append(f"{patch.name} in {tree}")
    for package in ("vllm", "flashinfer", "transformers"):
        for path in image.files_named("*.rej", SITE / package):
            faults.append(f"a mod's patch did not apply, and left {path}")
    require_none(faults)
    return ", ".join(present) or "the recipe has none", {"present": present}


def _audio_faults() -> list[str]:
    """One decoder writes a tenth of a second, and the other reads it back."""
    import av
    import soundfile

    rate = 16_000
    sound = io.BytesIO()
    soundfile.write(sound, [0.0] * (rate // 10), rate, format="FLAC")
    sound.seek(0)
    with av.open(sound) as container:
        samples = sum(frame.samples for frame in container.decode(audio=0))
    return [] if samples == rate // 10 else [f"PyAV decoded {samples} of {rate // 10} samples"]


def runtime() -> Found:
    machine = MACHINES[image.architecture()]
    require(platform.machine() == machine, f"Python runs as {platform.machine()}, not {machine}")
    require_none([f"the image ships a driver, {path}" for path in fake_gpu.shipped_drivers])
    tools = ("nvcc", "ninja", "c++", "vllm")
    faults = [f"{tool} is not on PATH" for tool in tools if not shutil.which(tool)]
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        faults.append("Python.h is missing")
    for library in ("libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1"):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            faults.append(str(error))
    # A cache folder that a mod made as root would stop every other user.
    for folder in (Path.home(), *Path.home().glob(".*/"), *Path.home().glob(".cache/*/")):
        if not os.access(folder, os.W_OK):
            faults.append(f"uid {os.getuid()} cannot write {folder}")
    has_audio = {"av", "soundfile"} <= image.locked_versions().keys()  # Older locks lack them.
    if has_audio:
        faults += _audio_faults()
    require_none(faults)
    user = f"uid {os.getuid()} ({getpass.getuser()})"
    summary = f"nvcc, ninja, C++, Python.h and the RDMA libraries are there for {user}"
    return summary + ("; audio decodes" if has_audio else ""), {}
