"""Images on this node, and copying only the layers that another node lacks."""

import hashlib
import json
import subprocess
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypedDict

from sparkbuild.node import NodeError, docker, image_store, programs

CHUNK = 1 << 20
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
# Engines agree on these. They differ in the image's ID, and in which empty fields they print.
SETTINGS = ("Env", "Cmd", "Entrypoint", "WorkingDir", "User", "Labels", "Volumes", "StopSignal")


class NodeImage(TypedDict):
    id: str
    content: str
    platform: str
    size: int
    whole: bool  # The containerd store can run an image whose layers it cannot hand on.
    layers: list[str]
    variables: dict[str, str]
    labels: dict[str, str]


def _is_whole(found: dict[str, Any]) -> bool:
    manifests = [each for each in found.get("Manifests") or () if each["Kind"] == "image"]
    return not manifests or any(each["Available"] for each in manifests)


def _variables(assignments: list[str]) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        variables[name] = value
    return variables


def describe(name: str) -> NodeImage | None:
    found = docker.api(f"/images/{name}/json?manifests=1")
    if found is None or not found["Os"]:  # It has a name here, but not its configuration.
        return None
    layers = found["RootFS"].get("Layers", [])
    platform = f"{found['Os']}/{found['Architecture']}"
    settings = {key: found["Config"].get(key) or None for key in SETTINGS}
    content = json.dumps([platform, layers, settings], sort_keys=True)
    return {
        "id": found["Id"],
        "content": hashlib.sha256(content.encode()).hexdigest(),
        "platform": platform,
        "size": found["Size"],
        "whole": _is_whole(found),
        "layers": layers,
        "variables": _variables(settings["Env"] or []),
        "labels": settings["Labels"] or {},
    }


def pull(name: str, platform: str) -> None:
    status, output = programs.run(["docker", "pull", "--quiet", f"--platform={platform}", name])
    if status:
        remedy = "Check its name, the network and 'docker login'."
        raise NodeError(f"{name} is not here, and cannot be pulled: {output}", remedy)


def tag(name: str, tags: list[str]) -> None:
    for new_name in tags:
        repository, _, version = new_name.rpartition(":")
        docker.api(f"/images/{name}/tag?repo={repository}&tag={version}", "POST")


def _common_start(ours: list[str], theirs: list[str]) -> int:
    count = 0
    for our_layer, their_layer in zip(ours, theirs, strict=False):
        if our_layer != their_layer:
            break
        count += 1
    return count


def shared(layers: list[str]) -> int:
    """How many of these an image here starts with."""
    most = 0
    for listed in docker.api("/images/json"):
        if image := describe(listed["Id"]):
            most = max(most, _common_start(layers, image["layers"]))
    return most


def sizes(name: str) -> list[int]:
    """Of the layers that hold anything, from the top down."""
    history = docker.api(f"/images/{name}/history") or ()
    return [step["Size"] for step in history if step["Size"]]


def _saved(name: str) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    command = ["docker", "save", name]
    with programs.running(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as save:
        assert save.stdout
        # The exit status says why an archive ends early.
        with (
            suppress(tarfile.ReadError),
            tarfile.open(fileobj=save.stdout, mode="r|", bufsize=CHUNK) as archive,
        ):
            for member in archive:
                file = archive.extractfile(member) if member.isfile() else None
                yield member, file
        errors = save.communicate()[1].decode(errors="replace").strip()
        if save.returncode:
            raise NodeError(f"docker save failed: {errors}", "Check that the disk has room.")


def _layer_files(name: str, layers: list[str]) -> list[str]:
    """Each layer's name in the archive."""
    if not image_store.is_containerd(docker.api("/info")):
        return [f"blobs/{layer.replace(':', '/')}" for layer in layers]
    # That store names them by their compressed hash, which only the archive's last file gives.
    manifests = []
    for member, file in _saved(name):  # To its end, where a failure of docker's is raised.
        if file and member.name == "manifest.json":
            manifests.append(json.load(file))
    saved_image = manifests[0][0]
    return list(saved_image["Layers"])


def only_below(names: Sequence[str], held: int) -> set[str]:
    """Those among the first `held`. A layer that comes again further up must still be sent."""
    return set(names[:held]) - set(names[held:])


def write(name: str, receivers: list[tuple[int, Callable[[bytes], None]]]) -> None:
    """One `docker save` for all. Each receiver says how many layers it has already."""
    image = describe(name)
    if image is None:
        raise NodeError(f"{name} has just been removed", "Try again.")
    layer_files = []
    if any(layers_held for layers_held, _ in receivers):
        layer_files = _layer_files(name, image["layers"])
    skips = [(only_below(layer_files, layers_held), send) for layers_held, send in receivers]
    for member, file in _saved(name):
        senders = [send for skipped, send in skips if member.name not in skipped]
        if not senders:
            continue
        content = iter(partial(file.read, CHUNK), b"") if file else ()
        for chunk in entry(member, content):
            for send in senders:
                send(chunk)
    for _, send in receivers:
        send(END_OF_ARCHIVE)


def entry(member: tarfile.TarInfo, content: Iterable[bytes]) -> Iterator[bytes]:
    """As it stands in an archive: the header, the content, and padding to a whole block."""
    yield member.tobuf()
    yield from content
    yield bytes(-member.size % tarfile.BLOCKSIZE)


def read(stream: IO[bytes]) -> None:
    options = {"stdin": stream, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with programs.running(["docker", "load", "--quiet"], **options) as load:
        output = load.communicate()[0].decode(errors="replace").strip()
    # With the containerd store, an image that cannot be unpacked still exits with 0.
    if load.returncode or "Error unpacking" in output:
        raise NodeError(f"docker load failed: {output}", "Check the link and the disk.")
