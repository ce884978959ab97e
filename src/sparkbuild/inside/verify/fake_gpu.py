"""Putting fake_gpu.c where the container runtime would put the real driver."""

import os
import re
import subprocess
from pathlib import Path

from sparkbuild.formats.layout import PREBUILT, SITE, triplet
from sparkbuild.inside.verify import image

NAMES = ("libcuda.so.1", "libnvidia-ml.so.1")
DRIVER = "580.0"
shipped_drivers: list[Path] = []


def answer(**values: object) -> None:
    os.environ.update({f"FAKE_GPU_{name.upper()}": str(value) for name, value in values.items()})


def install(capability: int) -> None:
    """Needs root. A failure here shows in the checks that need a driver."""
    folder = Path("/usr/lib", triplet(image.architecture()))
    searched = [
        str(folder),
        "/usr/lib",
        "/usr/local/lib",
        *os.environ.get("LD_LIBRARY_PATH", "").split(":"),
    ]
    # Look now, because afterwards ours cannot be told from one that the image ships.
    for place in searched:
        for name in NAMES:
            if Path(place, name).exists():
                shipped_drivers.append(Path(place, name))

    answer(capability=capability, uuid="GPU-verification", driver=DRIVER)
    compile_into(folder, [*image.files_named("*.so", SITE / "vllm"), *PREBUILT.glob("*/*.so")])


def compile_into(folder: Path, libraries: list[Path]) -> None:
    """Write a driver that these libraries can load."""
    command = ["nm", "--dynamic", "--undefined-only"] + [str(path) for path in libraries]
    symbols = subprocess.run(command, capture_output=True, text=True).stdout
    imported = set(re.findall(r" U (cu[A-Z]\w+)", symbols))
    # Each driver function that a library imports must exist, or the library would not load.
    aliases = [f"-Wl,--defsym={name}=no_device" for name in imported]
    source = Path(__file__).with_suffix(".c")
    for name in NAMES:
        library = folder / name
        library.unlink(missing_ok=True)
        image.run("gcc", "-shared", "-fPIC", source, "-o", library, f"-Wl,-soname,{name}", *aliases)
