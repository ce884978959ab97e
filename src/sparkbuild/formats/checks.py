"""Verification, as the host asks for it and the image answers.

GROUPS is the one place where a check is registered. docs/verification.md shows how to add one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

EXPECTED = Path("/sparkbuild/expected.json")
RESULT_PREFIX = "sparkbuild-check "
OUR_KERNEL_PATCH = "vllm/sm12x-grouped-fp8"
OUR_TILES_PATCH = "flashinfer/sm120-k64-tiles"


class ImageTraits(Protocol):
    """The fields of the host's `Contents` that decide which checks an image gets."""

    @property
    def strategy(self) -> str: ...
    @property
    def patches(self) -> list[str]: ...
    @property
    def kernels(self) -> bool: ...
    @property
    def tuned(self) -> bool: ...
    @property
    def forks(self) -> list[str]: ...


class CheckSpec(NamedTuple):
    name: str
    # As module:function in inside/verify/. It is text because the host may not import from there.
    function: str
    when: Callable[[ImageTraits], bool] = lambda image: True
    torch: bool = False  # Whether it imports torch, which is then imported once for all groups.


# Each group is one process, and its checks share their imports.
GROUPS = (
    (
        CheckSpec("records", "contents:records"),
        CheckSpec("versions", "contents:versions"),
        CheckSpec("forks", "contents:forks", when=lambda image: bool(image.forks)),
        CheckSpec("patches", "contents:patches"),
        CheckSpec("kernels", "binaries:kernels", when=lambda image: image.kernels),
        CheckSpec("source", "binaries:source", when=lambda image: image.strategy == "source"),
        CheckSpec("components", "binaries:components"),
        CheckSpec("runtime", "contents:runtime"),
        CheckSpec("trimmed", "trimming:trimmed"),
    ),
    (
        CheckSpec("torch", "loading:cuda_torch", torch=True),
        CheckSpec("ops", "loading:ops", torch=True),
        CheckSpec(
            "gate", "gate:gate", when=lambda image: OUR_KERNEL_PATCH in image.patches, torch=True
        ),
    ),
    (
        CheckSpec("flashinfer", "compilers:flashinfer", torch=True),
        CheckSpec("modules", "modules:modules"),
        CheckSpec("cute-dsl", "compilers:cute_dsl"),
    ),
    (CheckSpec("tiles", "tiles:tiles", when=lambda image: image.tuned, torch=True),),
)


def groups_for(image: ImageTraits) -> list[list[str]]:
    """The names of the checks that apply to an image, with one list for each group."""
    groups = []
    for group in GROUPS:
        groups.append([check.name for check in group if check.when(image)])
    return groups
