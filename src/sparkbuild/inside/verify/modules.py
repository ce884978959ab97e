"""The check of FlashInfer's prebuilt modules, which it would take in place of the sources."""

import os
from importlib import metadata
from pathlib import Path

from sparkbuild.formats.checks import OUR_TILES_PATCH
from sparkbuild.formats.layout import PREBUILT
from sparkbuild.formats.module_names import MOE, MOE_NVFP4, needed
from sparkbuild.inside import prebuild
from sparkbuild.inside.module_specs import choose_gpu, spec_of
from sparkbuild.inside.verify import image
from sparkbuild.inside.verify.image import Found, require, require_none


def _flashinfer_is_changed() -> bool:
    if "flashinfer" in image.lock().get("trees", {}):
        return True
    for patch in image.patches():
        if any(tree.startswith("flashinfer") for tree in patch.trees):
            return True
    return False


def _strangers(records: dict[str, prebuild.Record]) -> list[str]:
    ours = [record for record in records.values() if record["tree"] == prebuild.tree_hash()]
    known = {prebuild.library_in(PREBUILT, record) for record in ours}
    faults = []
    for library in PREBUILT.glob("*/*.so"):
        if library not in known:
            faults.append(f"{library.name} was not compiled from this image's FlashInfer")
    if _flashinfer_is_changed():
        for distribution in metadata.distributions():
            name = distribution.name.replace("_", "-")
            if name.startswith("flashinfer-jit-cache"):
                faults.append(f"{name} has unpatched modules, which would hide ours")
    return faults


def _load(name: str, library: Path) -> list[str]:
    """Have FlashInfer load a module. Return its archs for this GPU."""
    spec = spec_of(name)
    spec.build_and_load()
    require(str(library) in Path("/proc/self/maps").read_text(), f"{library} is not taken")
    archs = sorted(set(image.runnable_archs(library)))
    require(archs, f"{name} has no code for capability {image.capability()}")
    if name in (MOE, MOE_NVFP4) and image.has_patch(OUR_TILES_PATCH):
        require(b"SPARKBUILD_K64_TILES" in library.read_bytes(), f"{name} lacks the K=64 tiles")
    return archs


def modules() -> Found:
    records = prebuild.records(PREBUILT)
    named = image.build().get("modules", [])
    require_none(_strangers(records))
    missing = [name for name in needed(named) if name not in records]
    # A mod that changes FlashInfer makes the build leave them out.
    require(not missing or image.build()["mods"], f"{', '.join(missing)} is not prebuilt")
    choose_gpu(image.capability())
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"  # FlashInfer then fails where it would compile.
    archs = {}
    try:
        for name, record in records.items():
            archs[name] = _load(name, prebuild.library_in(PREBUILT, record))
    finally:
        del os.environ["FLASHINFER_DISABLE_JIT"]
    loaded = ", ".join(f"{name} ({', '.join(each)})" for name, each in archs.items())
    summary = f"FlashInfer loads {loaded} with no compiler" if archs else "none is prebuilt"
    if missing:
        summary += f"; a mod voided {', '.join(missing)}"
    return summary, {"archs": archs}
