"""The most memory that one job takes. docs/building.md has the measurements behind these."""

from sparkbuild.formats.memory_sizes import GIB

CUTLASS_UNIT = 6 * GIB  # Also for the units that have not been measured.
IMPORTING_FLASHINFER = GIB


def of_moe_unit(kernels: int) -> int:
    """One that FlashInfer generates for SM120."""
    return (5 + kernels) * GIB
