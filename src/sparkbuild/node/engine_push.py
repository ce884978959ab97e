"""Getting an image's top layers out of the engine, without its reading the others.

`docker save` writes out every layer. `docker push` skips those that the registry has, so the engine
pushes to one of ours, which says that it has the lower ones.
"""

import gzip
import hashlib
import io
import json
import os
import re
import secrets
import subprocess
import tarfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkbuild.node import NodeError, agent, docker, image_store, layers, programs
from sparkbuild.node.image_store import SEED_TAG
from sparkbuild.node.loopback_registry import REPOSITORY, Blob, Descriptor, Registry, serving

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
PLAIN_LAYER = "application/vnd.oci.image.layer.v1.tar"
PUSH_TAG = "passing"
SPARE_BYTES = 8 << 20  # For the manifest, the configuration and archives' headers.
SMALL_LAYER = 10 << 20  # Up to this, the classic store may send a layer without asking twice.
OWN_RECORD = re.compile(rf"pulled from 127\.0\.0\.1:\d+/{REPOSITORY}:{SEED_TAG}@")
# A build lets go of its records a moment after it ends.
TRIES_TO_REMOVE = 5
SECONDS_TO_LET_GO = 0.1
OWN_SOCKETS = Path("/proc/net/unix")  # Those that were made in this process's network.
LISTENING = "00010000"  # A socket's flags, in the fourth column there.


@dataclass(frozen=True)
class Top:
    """An image, less the layers at its bottom."""

    config: Blob
    layers: list[Descriptor | None]  # All. The classic store cannot describe those that it skips.
    files: dict[str, Blob]  # Of the top layers, by digest.
    manifest: bytes | None  # The classic store has none.


def compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def manifest_of(config: Blob, descriptors: Sequence[Descriptor]) -> bytes:
    """With the fields in the order of `docker save`, which makes it the same image ID."""
    described = {**config.descriptor(), "mediaType": CONFIG}
    fields = {"schemaVersion": 2, "mediaType": MANIFEST, "config": described}
    return compact({**fields, "layers": descriptors})


def _context() -> tuple[str, str]:
    """The name of the user's Docker context, and its engine's address."""
    fields = "--format={{.Name}} {{.Endpoints.docker.Host}}"
    status, output = programs.run(["docker", "context", "inspect", fields])
    if status:
        raise NodeError(f"docker context inspect failed: {output}")
    name, _, address = output.rpartition("\n")[2].partition(" ")  # After any warnings.
    return name, address


def shares_our_loopback(address: str, info: image_store.Info) -> bool:
    """A remote or rootless engine, or one in a virtual machine, has a loopback of its own."""
    if not address.startswith("unix://") or info["Name"] != os.uname().nodename:
        return False
    wanted = os.path.realpath(address.removeprefix("unix://"))
    for line in OWN_SOCKETS.read_text(errors="replace").splitlines():
        fields, slash, path = line.partition(" /")
        # Our own connection to the engine is listed under that path too, wherever the engine is.
        if slash and fields.split()[3] == LISTENING and os.path.realpath(f"/{path}") == wanted:
            return True
    return False


def _require_loopback() -> str:
    """Return the name of the engine's own builder, which is the context's."""
    name, address = _context()
    if not shares_our_loopback(address, docker.api("/info")):
        raise NodeError("its engine is in another network than sparkbuild")
    return name


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _push(image: layers.NodeImage, registry: Registry) -> Blob:
    """Return the manifest."""
    name = f"{registry.repository}:{PUSH_TAG}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with agent.finally_(lambda: docker.api(f"/images/{name}", "DELETE")):
        layers.tag(image["id"], [name])
        with programs.running(["docker", "push", "--quiet", name], **options) as push:
            registry.give_up = push.kill
            output = push.communicate()[0].decode(errors="replace")
    if push.returncode:
        raise NodeError(f"docker push failed: {registry.failure or _last_line(output)}")
    manifest = registry.pushed[PUSH_TAG]
    fields = json.loads(manifest.content())
    if "layers" not in fields:
        raise NodeError("the image is an index of several")
    # Which of them is an image's ID depends on the store.
    if image["id"] not in (manifest.digest, fields["config"]["digest"]):
        raise NodeError("its engine pushed another image")
    return manifest


def _alias(layer: str) -> str:
    """A digest that no real registry has, so the engine will never mistake a blob there for it."""
    return "sha256:" + hashlib.sha256(f"sparkbuild holds {layer}".encode()).hexdigest()


def _new_layer() -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(secrets.token_hex(16)))
    return archive.getvalue()


def _build_cache() -> list[dict[str, Any]]:
    usage = docker.api("/system/df?type=build-cache&verbose=1")
    # The second is its place from Docker 29.
    return usage.get("BuildCache") or (usage.get("BuildCacheUsage") or {}).get("Items") or []


def _remove_own_records() -> None:
    """In the build cache, they would keep the layers on disk after their image is removed."""
    for _ in range(TRIES_TO_REMOVE):
        records = _build_cache()
        own = [each["ID"] for each in records if OWN_RECORD.match(each["Description"])]
        if not own:
            return
        # A regular expression, in quotes. Docker 26 cannot choose records by their description.
        filters = json.dumps({"id": [json.dumps("|".join(own))]})
        removed = docker.api(f"/build/prune?all=1&filters={filters}", "POST")["CachesDeleted"]
        if len(removed or ()) == len(own):
            return
        time.sleep(SECONDS_TO_LET_GO)


def _introduce(bottom: list[str], platform: str, builder: str, registry: Registry) -> None:
    """Let the classic store know that the registry has these layers, under their aliases.

    It asks a registry only about layers that it has pushed or pulled before. So it is given a build
    from an image of them. It has them all and downloads none, but it notes where they are.
    """
    system, architecture = platform.split("/")
    unseen = registry.offer(_new_layer(), PLAIN_LAYER)  # Or the build could be found in the cache.
    rootfs = {"type": "layers", "diff_ids": [*bottom, unseen.digest]}
    fields = {"os": system, "architecture": architecture, "rootfs": rootfs}
    config = registry.offer(compact(fields), CONFIG)
    aliases = [Descriptor(mediaType=PLAIN_LAYER, digest=_alias(each), size=1) for each in bottom]
    manifest = registry.offer(manifest_of(config, [*aliases, unseen.descriptor()]), MANIFEST)
    reference = f"{registry.repository}:{SEED_TAG}@{manifest.digest}"

    command = ["docker", "buildx", "build", f"--builder={builder}", f"--platform={platform}"]
    command += ["--quiet", "--provenance=false", "--output=type=cacheonly", "-"]
    with agent.finally_(_remove_own_records):
        status, output = programs.run(command, given=f"FROM {reference}\n")
    if status:
        raise NodeError(f"docker buildx failed: {_last_line(output)}")


def _unpacked(packed: Blob, registry: Registry) -> Blob:
    """As `docker save` has it, so that a node's files do not depend on the way that they came."""
    packed.file.seek(0)
    with gzip.GzipFile(fileobj=packed.file, mode="rb") as content:
        return registry.keep(content, PLAIN_LAYER)


def _from_classic(image: layers.NodeImage, held: int, builder: str, registry: Registry) -> Top:
    _introduce(image["layers"][:held], image["platform"], builder, registry)
    skipped = {_alias(layer) for layer in layers.only_below(image["layers"], held)}
    registry.claims = skipped.__contains__
    manifest = json.loads(_push(image, registry).content())
    packed = [registry.pushed[layer["digest"]] for layer in manifest["layers"][held:]]
    top = [_unpacked(blob, registry) for blob in packed]
    descriptors = [None] * held + [blob.descriptor() for blob in top]
    config = registry.pushed[manifest["config"]["digest"]]
    return Top(config, descriptors, {blob.digest: blob for blob in top}, manifest=None)


def _stored_manifest(image: layers.NodeImage, registry: Registry) -> bytes:
    """The containerd store's, which names the layers' files. No blob is read for it."""
    registry.claims = lambda digest: True
    return _push(image, registry).content()


def _from_containerd(image: layers.NodeImage, held: int, registry: Registry) -> Top:
    stored = _stored_manifest(image, registry)
    manifest: dict[str, Any] = json.loads(stored)
    digests = [layer["digest"] for layer in manifest["layers"]]
    registry.claims = layers.only_below(digests, held).__contains__
    _push(image, registry)
    config = registry.pushed[manifest["config"]["digest"]]
    files = {digest: registry.pushed[digest] for digest in digests[held:]}
    return Top(config, manifest["layers"], files, stored)


def top_of(image: layers.NodeImage, held: int, files: ExitStack) -> Top:
    """All but the first `held` layers, in temporary files that last until `files` is closed."""
    builder = _require_loopback()
    sizes = layers.sizes(image["id"])
    top_count = len(image["layers"]) - held
    expected = sizes[:top_count] + [size for size in sizes[top_count:] if size <= SMALL_LAYER]
    with serving(files, room=sum(expected) + SPARE_BYTES) as registry:
        if image_store.is_containerd(docker.api("/info")):
            return _from_containerd(image, held, registry)
        return _from_classic(image, held, builder, registry)


def stored_files(bottom: list[str]) -> list[Descriptor]:
    """The files in which this node's containerd store has these layers."""
    _require_loopback()
    for listed in docker.api("/images/json"):
        # An image with no name of its own would be removed with the name that it is pushed under.
        image = layers.describe(listed["Id"]) if listed["RepoTags"] else None
        if image and image["whole"] and image["layers"][: len(bottom)] == bottom:
            with ExitStack() as files, serving(files, room=SPARE_BYTES) as registry:
                manifest = json.loads(_stored_manifest(image, registry))
            return list(manifest["layers"][: len(bottom)])
    raise NodeError("no tagged image there has the lower layers' files")
