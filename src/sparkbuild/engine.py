"""The one module that talks to the Docker engine."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from packaging.version import Version

from sparkbuild import process
from sparkbuild.errors import HostError, PrerequisiteError
from sparkbuild.node import image_store

OLDEST_API = Version("1.42")  # Docker 23, the first whose BuildKit has heredocs and COPY --link.
NEWEST_API = Version("1.51")  # From 1.53, the library's df() gets no build cache.
TIMEOUT_SECONDS = 900
SCRATCH_LABEL = "sparkbuild.scratch"
Event = dict[str, Any]


@dataclass(frozen=True)
class Image:
    id: str
    tags: tuple[str, ...]
    digests: tuple[str, ...]
    platform: str
    stored_size: int
    labels: Mapping[str, str]
    layers: tuple[str, ...]


@dataclass(frozen=True)
class CacheRecord:
    id: str
    parents: tuple[str, ...]
    description: str
    size: int
    created: datetime
    in_use: bool
    in_an_image: bool


def _events(transfer: Callable[..., Iterator[Event]]) -> Iterator[Event]:
    """A failure before the first event comes as a status, and any later one as an event."""
    try:
        yield from transfer(stream=True, decode=True)
    except APIError as error:
        yield {"error": str(error.explanation)}


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    pending = b""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)


def _tar(files: Mapping[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name.lstrip("/"))
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def _own_builder() -> str:
    """It has the context's name. Any other would see neither local base images nor our cache."""
    if os.environ.get("DOCKER_HOST"):
        return "default"
    context = docker.ContextAPI.get_context(os.environ.get("DOCKER_CONTEXT"))
    return str(context.Name) if context else "default"


class Engine:
    def __init__(self, api: docker.APIClient) -> None:
        self._api = api
        self._info = api.info()

    @property
    def id(self) -> str:
        return str(self._info["ID"])

    @property
    def architecture(self) -> str:
        return str(self._api.version()["Arch"])

    @property
    def local_folder(self) -> Path | None:
        """Where images are stored, if that is on this machine."""
        folder = image_store.folder(self._info)
        here = self._info["Name"] == os.uname().nodename and os.access(folder, os.F_OK)
        return folder if here else None

    @property
    def has_init(self) -> bool:
        """The small first process behind --init, which some distributions pack separately."""
        return bool(self._info.get("InitCommit", {}).get("ID") != "N/A")

    @property
    def is_rootless(self) -> bool:
        return "name=rootless" in (self._info.get("SecurityOptions") or ())

    @property
    def uses_containerd_store(self) -> bool:
        return image_store.is_containerd(self._info)

    @property
    def insecure_registries(self) -> tuple[list[str], list[str]]:
        """Hosts, and ranges of addresses."""
        settings = self._info["RegistryConfig"]
        hosts = [host for host, index in settings["IndexConfigs"].items() if not index["Secure"]]
        return hosts, settings.get("InsecureRegistryCIDRs") or []

    def image(self, name: str) -> Image | None:
        try:
            found = self._api.inspect_image(name)
        except NotFound:
            return None
        config = found.get("Config") or {}
        return Image(
            id=found["Id"],
            tags=tuple(found.get("RepoTags") or ()),
            digests=tuple(entry.partition("@")[2] for entry in found.get("RepoDigests") or ()),
            platform=f"{found['Os']}/{found['Architecture']}",
            stored_size=found["Size"],
            labels=config.get("Labels") or {},
            layers=tuple(found["RootFS"].get("Layers") or ()),
        )

    def images(self, label: str) -> list[Image]:
        images = []
        for entry in self._api.images(filters={"label": label}):
            if image := self.image(entry["Id"]):  # It may have been removed since.
                images.append(image)
        return images

    def registry_digest(self, reference: str) -> str | None:
        try:
            return str(self._api.inspect_distribution(reference)["Descriptor"]["digest"])
        except APIError:
            return None

    def layer_sizes(self, image: str) -> list[int]:
        return [step["Size"] for step in self._api.history(image)]

    def unpacked_size(self, image: Image) -> int:
        if not self.uses_containerd_store:
            return image.stored_size
        # That store gives the compressed size, and knows a layer's own once it has unpacked it.
        return max(sum(self.layer_sizes(image.id)), image.stored_size)

    def push(self, name: str, auth_config: dict[str, str] | None) -> Iterator[Event]:
        return _events(partial(self._api.push, name, auth_config=auth_config))

    def pull(self, name: str, auth_config: dict[str, str] | None) -> Iterator[Event]:
        return _events(partial(self._api.pull, name, auth_config=auth_config))

    def tag(self, image: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        self._api.tag(image, repository, tag)

    def remove_image(self, name: str) -> bool:
        """Remove a tag, and the image with its last one. False if something still needs it."""
        try:
            self._api.remove_image(name)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
            return False
        return True

    def images_in_use(self) -> set[str]:
        return {container["ImageID"] for container in self._api.containers(all=True)}

    def build(
        self, arguments: Sequence[str], env: Mapping[str, str], on_line: Callable[[str], None]
    ) -> int:
        status, _ = process.capture(["docker", "buildx", "version"])
        if status:
            raise PrerequisiteError(
                "Docker's buildx plugin is missing",
                "Install docker-buildx or docker-buildx-plugin.",
            )
        command = ["docker", "buildx", "build", f"--builder={_own_builder()}", "--progress=plain"]
        status = process.stream([*command, *arguments], on_line, env)
        if status:
            self._api.ping()  # When the engine stops, buildx only says that it was canceled.
        return status

    def build_cache(self) -> list[CacheRecord]:
        return [
            CacheRecord(
                id=record["ID"],
                # Docker 23 to 29 misspell this key.
                parents=tuple(record.get("Parents") or record.get(" Parents") or ()),
                description=record.get("Description", ""),
                size=record["Size"],
                created=datetime.fromisoformat(record["CreatedAt"]),
                in_use=record["InUse"],
                in_an_image=record["Shared"],
            )
            for record in self._api.df().get("BuildCache") or ()
        ]

    def remove_cache_record(self, record: str) -> int:
        """Return the bytes that this freed."""
        filters: Any = {"id": record}
        return int(self._api.prune_builds(filters=filters, all=True)["SpaceReclaimed"])

    @contextmanager
    def container(
        self,
        image: Image,
        command: Sequence[str],
        files: Mapping[str, bytes],
        cgroupns: Literal["host"] | None = None,
    ) -> Iterator[Iterator[str]]:
        """The lines of a container that has these files and no network, and does not stay."""
        archive = _tar(files)
        created: dict[str, Any] = self._api.create_container(
            image.id,
            entrypoint=list(command),
            user="0",
            platform=image.platform,
            labels={SCRATCH_LABEL: ""},
            use_config_proxy=False,
            host_config=self._api.create_host_config(
                network_mode="none", auto_remove=True, cgroupns=cgroupns
            ),
        )
        try:
            self._api.put_archive(created["Id"], "/", archive)
            output = self._api.attach(created["Id"], stream=True)
            self._api.start(created["Id"])
            yield _lines(output)
        finally:
            self._remove_container(created["Id"])

    def read_files(self, image: Image, paths: Iterable[str]) -> dict[str, bytes]:
        """Those that the image has. Nothing in it is run, so its platform does not matter."""
        created: dict[str, Any] = self._api.create_container(
            image.id,
            entrypoint=["never-started"],
            platform=image.platform,
            labels={SCRATCH_LABEL: ""},
            use_config_proxy=False,
        )
        files = {}
        try:
            for path in paths:
                with suppress(NotFound):
                    chunks, _ = self._api.get_archive(created["Id"], path)
                    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
                        member = tar.next()
                        if member and member.isfile() and (file := tar.extractfile(member)):
                            files[path] = file.read()
        finally:
            self._remove_container(created["Id"])
        return files

    def _remove_container(self, container: str) -> None:
        with suppress(NotFound):
            try:
                self._api.remove_container(container, force=True)
            except APIError as error:
                if error.status_code != 409:  # The engine is at it already.
                    raise
                self._api.wait(container, condition="removed")

    def remove_scratch_containers(self) -> None:
        """Those that a killed run left behind."""
        stopped = {"label": SCRATCH_LABEL, "status": ["created", "exited"]}
        for container in self._api.containers(all=True, filters=stopped):
            self._api.remove_container(container["Id"])


@contextmanager
def connect() -> Iterator[Engine]:
    try:
        api = docker.from_env(timeout=TIMEOUT_SECONDS).api
        if Version(api.api_version) > NEWEST_API:
            api.close()
            api = docker.from_env(timeout=TIMEOUT_SECONDS, version=str(NEWEST_API)).api
        engine = Engine(api)
    except (DockerException, requests.RequestException) as error:
        if "Permission" in str(error):
            remedy = "Run 'sudo usermod -aG docker $USER' and log in again."
            raise PrerequisiteError("you may not use the Docker engine", remedy) from None
        remedy = "Install and start Docker. In a checkout, scripts/run can start a private engine."
        raise PrerequisiteError("no Docker engine answers", remedy) from None
    try:
        if Version(api.api_version) < OLDEST_API:
            raise PrerequisiteError("this Docker engine is too old", "Install Docker 23 or newer.")
        yield engine
    # The library reads a push's or pull's events straight from urllib3.
    except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if isinstance(error, requests.ConnectionError | urllib3.exceptions.ProtocolError):
            cause = "it stopped answering"
        else:
            cause = getattr(error, "explanation", None) or str(error)
        remedy = "Check that it is running and that its disk has room, then try again."
        raise HostError(f"the Docker engine failed: {cause}", remedy) from None
    finally:
        api.close()
