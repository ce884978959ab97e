"""An archive for `docker load` that has only an image's top layers."""

import hashlib
import json
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypedDict

from sparkbuild.node import NodeError, docker, engine_push, layers
from sparkbuild.node.engine_push import PLAIN_LAYER, Top, compact
from sparkbuild.node.loopback_registry import Descriptor

INDEX = "application/vnd.oci.image.index.v1+json"
# An OCI manifest lists layers by these names.
OCI_TYPES = {
    "application/vnd.docker.image.rootfs.diff.tar": PLAIN_LAYER,
    "application/vnd.docker.image.rootfs.diff.tar.gzip": f"{PLAIN_LAYER}+gzip",
    "application/vnd.docker.image.rootfs.diff.tar.zstd": f"{PLAIN_LAYER}+zstd",
}

_exports: dict[str, tuple[Top, ExitStack]] = {}


class Held(TypedDict):
    """The layers that a receiver has already."""

    count: int
    files: list[Descriptor] | None  # None on the classic store, which keeps no layer as a file.


def export(name: str, held: int) -> None:
    """Get all but the first `held` layers from the engine, for one use of `exported`."""
    image = layers.describe(name)
    if image is None:
        raise NodeError(f"{name} has just been removed")
    if _tagged(name) not in (docker.api(f"/images/{name}/json")["RepoTags"] or ()):
        raise NodeError(f"{name} is not one of the image's tags")
    with ExitStack() as files:
        top = engine_push.top_of(image, held, files)
        _exports[name] = top, files.pop_all()


@contextmanager
def exported(name: str) -> Iterator[Top]:
    top, files = _exports.pop(name)
    with files:
        yield top


def _tagged(name: str) -> str:
    last_part = name.rpartition("/")[2]  # A colon before it belongs to a registry's port.
    return name if ":" in last_part else f"{name}:latest"


def full_name(name: str) -> str:
    """As the containerd store spells it, with the registry that Docker leaves out."""
    first, slash, _ = name.partition("/")
    if not slash:
        return f"docker.io/library/{_tagged(name)}"
    is_host = "." in first or ":" in first or first == "localhost" or first != first.lower()
    return _tagged(name) if is_host else f"docker.io/{_tagged(name)}"


def _path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _manifest(top: Top, held_files: list[Descriptor]) -> bytes:
    """It names the receiver's files, which may hold the same layers packed in another way."""
    descriptors = held_files + [each for each in top.layers[len(held_files) :] if each]
    own_digests = [each and each["digest"] for each in top.layers]
    if top.manifest and own_digests == [each["digest"] for each in descriptors]:
        return top.manifest
    as_oci: list[Descriptor] = [
        {**each, "mediaType": OCI_TYPES.get(each["mediaType"], each["mediaType"])}
        for each in descriptors
    ]
    return engine_push.manifest_of(top.config, as_oci)


def _oci_layout(name: str, manifest: bytes) -> dict[str, bytes]:
    """What the containerd store reads."""
    digest = f"sha256:{hashlib.sha256(manifest).hexdigest()}"
    names = {
        "io.containerd.image.name": full_name(name),
        "org.opencontainers.image.ref.name": _tagged(name).rpartition(":")[2],
    }
    media_type = json.loads(manifest).get("mediaType", engine_push.MANIFEST)
    entry = {"mediaType": media_type, "digest": digest, "size": len(manifest), "annotations": names}
    return {
        _path(digest): manifest,
        "index.json": compact({"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}),
        "oci-layout": compact({"imageLayoutVersion": "1.0.0"}),
    }


def _classic_listing(name: str, top: Top) -> dict[str, bytes]:
    """What the classic store reads. It does not open the file of a layer that it has."""
    paths = [_path(each["digest"]) if each else "held" for each in top.layers]
    entry = {"Config": _path(top.config.digest), "RepoTags": [_tagged(name)], "Layers": paths}
    return {"manifest.json": compact([entry])}


def _member(path: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path)
    member.size = size
    return member


def archive(name: str, top: Top, held: Held) -> Iterator[bytes]:
    lacking = dict.fromkeys(each["digest"] for each in top.layers[held["count"] :] if each)
    for blob in [top.config, *(top.files[digest] for digest in lacking)]:
        yield from layers.entry(_member(_path(blob.digest), blob.size), blob.chunks())
    if held["files"] is None:
        documents = _classic_listing(name, top)
    else:
        documents = _oci_layout(name, _manifest(top, held["files"]))
    for path, content in documents.items():
        yield from layers.entry(_member(path, len(content)), [content])
    yield layers.END_OF_ARCHIVE
