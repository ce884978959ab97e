"""The check that nothing needed went when the wheels were trimmed."""

import re
from fnmatch import fnmatch
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from sparkbuild.formats.layout import UNUSED
from sparkbuild.inside.verify import image
from sparkbuild.inside.verify.image import Found, require, require_none

TRITONS = ("triton", "tokenspeed_triton")


def _kernel() -> None:
    pass


def _needs_removed(libraries: list[Path]) -> list[str]:
    unused = [Path(pattern).name for pattern in UNUSED]
    removed = [pattern for pattern in unused if ".so" in pattern]
    # Given one file only, readelf would not name it.
    listing = image.run("readelf", "--dynamic", *libraries, "/bin/sh")
    faults = []
    for section in listing.split("\nFile: "):
        for needed in re.findall(r"\(NEEDED\).*\[(.+)\]", section):
            if any(fnmatch(needed, pattern) for pattern in removed):
                library = section.splitlines()[0]
                faults.append(f"{library} needs {needed}, which was removed")
    return faults


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def trimmed() -> Found:
    libraries = [path for path in image.all_libraries() if _is_elf(path)]
    require_none(_needs_removed(libraries))
    compilers = [name for name in TRITONS if find_spec(name)]
    require(compilers, "Triton is missing")
    for name in compilers:
        triton = import_module(name)
        source = triton.compiler.ASTSource(triton.jit(_kernel), signature={})
        target = triton.backends.compiler.GPUTarget("cuda", image.capability(), 32)
        require(triton.compile(source, target).asm["cubin"], f"{triton.__name__} made no code")
    summary = f"none of {len(libraries)} libraries needs a removed one; {' and '.join(compilers)}"
    return f"{summary} compiled a kernel for sm_{image.capability()}", {}
