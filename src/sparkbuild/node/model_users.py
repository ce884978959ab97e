"""Which running servers on this node read a model."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sparkbuild.node import docker
from sparkbuild.node.labels import DETAILS_LABEL, LABEL

SERVER_COMMAND = re.compile(r"(^|[\0/])vllm\0serve\0|\0-m\0(vllm|sglang)\.")


@dataclass(frozen=True)
class Server:
    name: str
    words: str  # Its command, and whatever else may name its models.
    mounts: list[str]  # Their sources, after following links.

    def names(self, model: str, folder: Path) -> bool:
        """As a whole word, also inside JSON or a path. org/name is not in org/name-fp8."""
        either = f"{re.escape(model)}|{re.escape(folder.name)}"
        return bool(re.search(rf"(?<![\w.-])({either})(?![\w.-])", self.words))

    def reads(self, model: str, folder: Path, files: Collection[str]) -> bool:
        """A container that has the whole cache mounted reads only the models that it names."""
        real = os.path.realpath(folder)
        places = (real, os.path.realpath(folder.parent))
        for mount in self.mounts:
            if mount in files or _is_within(mount, real):
                return True
            if any(_is_within(place, mount) for place in places) and self.names(model, folder):
                return True
        return False


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def in_containers() -> list[Server]:
    """Ours, and other tools' too. It raises if an engine runs that we may not ask."""
    if not shutil.which("docker"):
        return []
    try:
        running = docker.api("/containers/json")
    except docker.NoEngineError:
        return []
    servers = []
    for found in running:
        labels = found["Labels"] or {}
        details = json.loads(labels.get(DETAILS_LABEL, "{}"))
        words = [found["Command"], details.get("model", ""), *details.get("assets", ())]
        name = labels.get(LABEL) or f"container {found['Names'][0].lstrip('/')}"
        sources = [mount["Source"] for mount in found["Mounts"] or () if mount.get("Source")]
        servers.append(Server(name, " ".join(words), list(map(os.path.realpath, sources))))
    return servers


def in_processes() -> Iterator[Server]:
    """For a server outside Docker, and for one that `docker exec` started, as eugr's tool does."""
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):  # It may have just ended.
            command = os.fsdecode(file.read_bytes())
            if SERVER_COMMAND.search(command):
                yield Server(f"process {file.parent.name}", command, [])
