"""Docker's two image stores: which one an engine uses, and on which disk."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SYSTEM_SOCKET = Path("/run/containerd/containerd.sock")
SYSTEM_SETTINGS = Path("/etc/containerd/config.toml")
SYSTEM_FOLDER = "/var/lib/containerd"
SEED_TAG = "sparkbuild-seed"  # In no registry. It marks the layers that a build pulled as ours.

Info = Mapping[str, Any]  # The engine's answer to /info.


def is_containerd(info: Info) -> bool:
    return "io.containerd.snapshotter" in str(info["DriverStatus"])


def _uses_system_containerd(info: Info) -> bool:
    """Otherwise the engine has started its own, inside its data folder."""
    if address := info.get("Containerd", {}).get("Address"):
        return Path(address).resolve() == SYSTEM_SOCKET.resolve()
    return SYSTEM_SOCKET.exists()  # Before Docker 27, an engine does not say.


def folder(info: Info) -> Path:
    """Where the layers are. Docker's data-root does not move those that containerd keeps."""
    if not (is_containerd(info) and _uses_system_containerd(info)):
        return Path(info["DockerRootDir"])
    try:
        settings = tomllib.loads(SYSTEM_SETTINGS.read_text())
    except OSError:
        settings = {}
    return Path(settings.get("root", SYSTEM_FOLDER))
