"""How to get an image. None of it changes what the image holds."""

from dataclasses import dataclass

from sparkbuild.registry.names import Repository


@dataclass(frozen=True)
class BuildOptions:
    network_mode: str | None = None  # Of the build's steps, as `docker build --network` takes it.
    verify: bool = True
    pull_from: Repository | None = None  # Where it may have been published.
    disk_promised: int = 0  # Bytes of the engine's disk, for a download that runs beside the build.
