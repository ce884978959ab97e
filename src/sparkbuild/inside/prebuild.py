"""prebuild ACTION ARGUMENT...: compile FlashInfer's modules ahead of their first use.

FlashInfer takes whatever is in its folder of prebuilt modules, and never compares it with the
sources. So each of ours has a record of the tree that it came from, and is kept only with that.
"""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypedDict

from sparkbuild.formats.layout import PREBUILT, RECORDS, SITE, capabilities
from sparkbuild.formats.module_names import MOE, MOE_PARTS
from sparkbuild.inside import ledger, peaks
from sparkbuild.inside.jobs import empty_driver, ninja, processors
from sparkbuild.inside.module_specs import choose_gpu, spec_of
from sparkbuild.inside.split_units import best_unit_size, has_moe_kernels, parts_of

TOOLS = ("apache-tvm-ffi", "nvidia-cuda-nvcc")


class Record(TypedDict):
    library: str  # FlashInfer's name for it.
    tree: str
    capability: int


@cache
def tree_hash() -> str:
    """Of all that decides a module's code."""
    versions = []
    for tool in TOOLS:
        versions += [each.version for each in metadata.distributions(name=tool)]
    digest = hashlib.sha256(repr([platform.machine(), *versions]).encode())
    for part in ("data", "jit"):
        for folder, subfolders, names in os.walk(SITE / "flashinfer" / part):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__", PREBUILT.name})
            for name in sorted(names):
                path = Path(folder, name)
                digest.update(os.fsencode(path) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def records(store: Path) -> dict[str, Record]:
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(store.glob("*.json"))}


def library_in(store: Path, record: Record) -> Path:
    return store / record["library"] / f"{record['library']}.so"


def _keep(name: str, record: Record, source: Path, store: Path) -> None:
    """The record comes last, so it never stands for half a file."""
    target = library_in(store, record)
    partial = store / "module.incomplete"
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, partial)
    partial.replace(target)
    partial.write_text(json.dumps(record))
    partial.replace(store / f"{name}.json")


def describe(work: str, capability: str, *names: str) -> None:
    """Have FlashInfer write the sources and ninja files. Any machine can then compile them."""
    with ledger.claim(peaks.IMPORTING_FLASHINFER) as claim:
        _describe(work, capability, names, best_unit_size(claim.budget, processors()))


def _describe(work: str, capability: str, names: Sequence[str], moe_kernels: int) -> None:
    choose_gpu(int(capability))
    os.environ["FLASHINFER_WORKSPACE_BASE"] = work
    os.environ["FLASHINFER_EXTRA_LDFLAGS"] = f"-L{work} -Wl,--no-as-needed -lcuda -Wl,--as-needed"
    jobs = []
    for name in names:
        spec = spec_of(name)
        spec.sources.sort()  # Some are in a folder's order, which differs between machines.
        folder = Path(work, "parts", name)
        whole = [unit for unit in spec.sources if has_moe_kernels(unit)]
        large = []
        for unit in whole:
            large += parts_of(unit, moe_kernels, folder)
        spec.sources = [unit for unit in spec.sources if unit not in whole] + large
        spec.write_ninja()
        rules = spec.ninja_path.read_text()  # ccache knows only this option's short name.
        spec.ninja_path.write_text(rules.replace("--generate-dependencies-with-compile", "-MD"))
        record = Record(library=spec.name, tree=tree_hash(), capability=int(capability))
        first = large
        if large and len(large) >= len(spec.sources) / 3:  # The few others can share their turn.
            first = spec.sources
        # To ninja, SOURCE^ is what is made from that source.
        targets = [f"{unit.resolve()}^" for unit in first]
        peak = peaks.of_moe_unit(moe_kernels)
        jobs.append([name, record, str(spec.ninja_path.parent), targets, peak])
    Path(work, "jobs.json").write_text(json.dumps(jobs))


def compile_described(work: str, store: str) -> None:
    compiler = os.environ.get("CXX", "c++")
    empty_driver(compiler, f"{work}/libcuda.so")
    for name, record, folder, large, peak in json.loads(Path(work, "jobs.json").read_bytes()):
        os.environ["NINJA_STATUS"] = f"[{name} %f/%t] "
        if large:  # By themselves, so that more of the others can run at once.
            ninja(folder, peak, large)
        ninja(folder, peaks.CUTLASS_UNIT)
        _keep(name, record, library_in(Path(folder).parent, record), Path(store))


def _usable(name: str, store: Path, capability: int) -> Record | None:
    stored = records(store)
    # The whole MoE module does for any of its parts.
    for candidate in [name, MOE] if name in MOE_PARTS else [name]:
        record = stored.get(candidate)
        is_ours = record and (record["tree"], record["capability"]) == (tree_hash(), capability)
        if record and is_ours and library_in(store, record).is_file():
            return record
    return None


def provide(work: str, store: str, others: str, *names: str) -> None:
    """Fill `store`: from the image, from another image with the same tree, or by compiling."""
    recipe = json.loads((RECORDS / "recipe.json").read_bytes())
    capability = capabilities(recipe["build"]["arch"])[0]
    turn = os.open(store, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)  # Another launch may be at it.
    missing = set(names) - set(records(Path(store)))
    for source in (PREBUILT, *sorted(Path(others).glob("*/ready"))):
        for name in sorted(missing):
            record = _usable(name, source, capability)
            if record:
                _keep(name, record, library_in(source, record), Path(store))
                missing.remove(name)
    if missing:
        describe(work, str(capability), *sorted(missing))
        compile_described(work, store)
        shutil.rmtree(work)  # Until now, it let an interrupted compile go on.


def drop_stale() -> None:
    for name, record in records(PREBUILT).items():
        if record["tree"] != tree_hash():
            print(f"notice: a mod changed FlashInfer, so the prebuilt {name} is left out")
            shutil.rmtree(library_in(PREBUILT, record).parent)
            (PREBUILT / f"{name}.json").unlink()


ACTIONS: dict[str, Callable[..., None]] = {
    "describe": describe,
    "compile_described": compile_described,
    "provide": provide,
    "drop_stale": drop_stale,
}

if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    ACTIONS[action](*arguments)
