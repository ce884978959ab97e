"""Which GPU code a library holds, from the headers of its fat binaries.

cuobjdump lists the same, but not which PTX has machine code beside it, and it reads gigabytes.
"""

import mmap
import struct
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sparkbuild.formats.layout import capabilities

MAGIC = struct.pack("<I", 0xBA55ED50)
CONTAINER = struct.Struct("<4xHHQ")  # version, header size, content size
ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and code size, minor, major, arch, flags
SECTION = struct.Struct("<I20xQQ")  # name, offset, size
PTX, MACHINE_CODE = 1, 2
SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


class Code(NamedTuple):
    arch: str
    ptx: tuple[int, int] | None  # The PTX ISA's version; None for machine code.

    def __str__(self) -> str:
        return f"PTX {self.ptx[0]}.{self.ptx[1]}" if self.ptx else self.arch

    def runs_on(self, capability: int) -> bool:
        # Plain PTX runs on every later GPU. With a suffix, it is as limited as machine code.
        if self.ptx and self.arch[-1].isdigit():
            return capability >= capabilities(self.arch)[0]
        return capability in capabilities(self.arch)


def _section(elf: mmap.mmap, wanted: bytes) -> tuple[int, int]:
    """Where a section starts and ends. 0x28 and 0x3A are places in the header of a 64-bit ELF."""
    [table] = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    sections = [SECTION.unpack_from(elf, table + index * entry_size) for index in range(count)]
    for name, offset, size in sections:
        start = sections[names_index][1] + name
        if elf[start : start + len(wanted) + 1] == wanted + b"\0":
            return offset, offset + size
    return 0, 0


# An image has tens of thousands of entries and few kinds, and may be read under emulation.
@cache
def _code(kind: int, minor: int, major: int, arch: int, flags: int) -> Code:
    suffix = "".join(letter for bit, letter in SUFFIXES.items() if flags & bit)
    return Code(f"sm_{arch}{suffix}", (major, minor) if kind == PTX else None)


def _entries(elf: mmap.mmap, position: int, end: int) -> Iterator[Code]:
    while position < end:
        kind, header, size, minor, major, arch, flags = ENTRY.unpack_from(elf, position)
        if kind in (PTX, MACHINE_CODE):
            yield _code(kind, minor, major, arch, flags)
        position += max(header, ENTRY.size) + size


def units(library: Path) -> list[list[Code]]:
    """For each compiled source file, the forms in which the library has it."""
    found = []
    with library.open("rb") as file:
        if file.read(5) != b"\x7fELF\x02":
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
            position, end = _section(elf, b".nv_fatbin")
            while (position := elf.find(MAGIC, position, end)) >= 0:
                _, header, size = CONTAINER.unpack_from(elf, position)
                start = position + max(header, CONTAINER.size)
                found.append(list(_entries(elf, start, start + size)))
                position = start + size
    return found


def _preference(code: Code) -> tuple[bool, int, str]:
    """Machine code before PTX, then the newest arch. The length puts sm_100 after sm_90."""
    return not code.ptx, len(code.arch.rstrip("af")), code.arch


def chosen_code(library: Path, capability: int) -> Counter[Code]:
    """What the driver would take from each unit: machine code if any runs, else PTX."""
    chosen: Counter[Code] = Counter()
    for unit, count in Counter(map(tuple, units(library))).items():
        if usable := [code for code in unit if code.runs_on(capability)]:
            chosen[max(usable, key=_preference)] += count
    return chosen
