"""Debian's registry on loopback, and empty engines such as a CI job gets."""

import base64
import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, Literal

import bcrypt
import docker

from rig import ENGINE_GROUP, SPARKBUILD, cut_down, run, wait_for, with_older_docker
from rig.front import NAME, PASSWORD, Front
from sparkbuild import paths
from sparkbuild.recipe.lockfile import read_lock


def _native_architecture() -> str:
    return run("docker", "version", "--format={{.Server.Arch}}")


@contextmanager
def registry_image() -> Iterator[str]:
    """A mod installs it, so that nothing is needed but the engine."""
    lock = read_lock(paths.DATA / "recipes/stacks/vllm-0.34.lock")
    files = {
        "registry.lock": cut_down(lock, ["six"]),
        "registry.yaml": "extends: vllm-0.34\nbuild: {patches: [], mods: [install]}",
        "install/run.sh": "#!/bin/sh\napt-get update && apt-get install -y docker-registry",
    }
    native = f"--platform=linux/{_native_architecture()}"
    with TemporaryDirectory() as folder:
        Path(folder, "install").mkdir()
        for name, text in files.items():
            Path(folder, name).write_text(text)
        built = run(SPARKBUILD, "build", "-r", f"{folder}/registry.yaml", native, "--no-verify")
    # Under a name that clean-ups of sparkbuild's images leave alone.
    image = f"rig-registry:{os.getpid()}"
    run("docker", "tag", built, image)
    run("docker", "rmi", built)
    try:
        yield image
    finally:
        run("docker", "rmi", image, check=False)


def _accepts(address: tuple[str, int]) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@contextmanager
def registry(image: str, login: Literal["bearer", "basic", "none"]) -> Iterator[Front]:
    with Front() as front:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        front.backend = "{}:{}".format(*address)
        token = {"realm": f"http://{front.address}/token", "service": NAME, "issuer": NAME}
        ways: dict[str, Any] = {
            "bearer": {"auth": {"token": {**token, "rootcertbundle": "/ca.pem"}}},
            "basic": {"auth": {"htpasswd": {"realm": NAME, "path": "/htpasswd"}}},
            "none": {},
        }
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": "/data"}, "delete": {"enabled": True}},
            "http": {"addr": front.backend, "relativeurls": True},
            **ways[login],
        }
        start = (
            'echo "$1" >/ca.pem; echo "$2" >/htpasswd; echo "$3" >/c; exec docker-registry serve /c'
        )
        files = (
            front.authority.cert_pem.bytes().decode(),
            f"writer:{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()}",
            json.dumps(config),
        )
        engine = docker.from_env()
        container = engine.containers.run(
            image, ["bash", "-c", start, "-", *files], detach=True, network_mode="host"
        )
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            wait_for(lambda: _accepts(address))
            yield front
        finally:
            front.shutdown()
            container.remove(force=True)


def docker_config(folder: Path, host: str, user: str, password: str = PASSWORD) -> dict[str, str]:
    """The variable that makes this the only login."""
    folder.mkdir(parents=True, exist_ok=True)
    login = base64.b64encode(f"{user}:{password}".encode()).decode()
    plugins = [str(Path.home() / ".docker/cli-plugins")]
    settings = {"auths": {host: {"auth": login}} if user else {}, "cliPluginsExtraDirs": plugins}
    (folder / "config.json").write_text(json.dumps(settings))
    return {"DOCKER_CONFIG": str(folder)}


def _dockerd_command(folder: Path, host: str, containerd: bool) -> list[str]:
    namespace = f"rig{secrets.token_hex(4)}"  # The folder's name is not always a valid one.
    settings = {
        "features": {"containerd-snapshotter": containerd},
        "containerd-namespace": namespace,
        "containerd-plugins-namespace": f"{namespace}p",
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    command = ["dockerd", f"--config-file={folder}/daemon.json", f"--pidfile={folder}/pid"]
    command += [f"--host={host}", f"--group={ENGINE_GROUP}"]
    command += [f"--data-root={folder}/data", f"--exec-root={folder}/run"]
    # No bridge and no firewall rules: the machine's network stays as it is.
    command += ["--bridge=none", "--userland-proxy=false", "--iptables=false"]
    return [*command, "--ip-forward=false", "--ip-masq=false"]


def copy_images(images: list[str], host: str) -> None:
    """From this machine's engine to the one at `host`."""
    run("sh", "-c", 'docker save "$@" | docker -H "$0" load', host, *images)


def _copy_bootstrapped_bases(host: str, cross: bool) -> None:
    """No registry has them. Only a cross build needs the other architecture's."""
    base = os.environ.get("SPARKBUILD_BOOTSTRAPPED_BASE")
    if not base:
        return
    wanted = f"{base}-*" if cross else f"{base}-{_native_architecture()}"
    images = run("docker", "images", wanted, "--format={{.Repository}}:{{.Tag}}").split()
    copy_images(images, host)


@contextmanager
def _own_disk(folder: Path, free_bytes: int) -> Iterator[None]:
    """Mount a new file system there, with that much room."""
    with NamedTemporaryFile(prefix="rig-disk-") as disk:
        disk.truncate(int(1.1 * free_bytes))  # The file system takes some for itself.
        run("mkfs.ext4", "-q", "-m", 0, disk.name)
        run("mount", "-o", "loop", disk.name, folder)
        try:
            surplus = shutil.disk_usage(folder).free - free_bytes
            run("fallocate", "--length", surplus, folder / "surplus")
            yield
        finally:
            run("umount", "--lazy", folder)


@contextmanager
def fresh_machine(
    containerd: bool = False, older: bool = False, cross: bool = False, disk_bytes: int = 0
) -> Iterator[dict[str, str]]:
    """The variables of an engine and a user that have built nothing. It needs root."""
    with (
        TemporaryDirectory(prefix="rig-") as name,
        _own_disk(Path(name), disk_bytes) if disk_bytes else nullcontext(),
    ):
        folder = Path(name)
        folder.chmod(0o755)
        host = f"unix://{name}/docker.sock"
        path = with_older_docker(os.environ["PATH"]) if older else os.environ["PATH"]
        with subprocess.Popen(
            _dockerd_command(folder, host, containerd),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PATH": path},
        ) as daemon:
            try:
                wait_for(lambda: run("docker", "-H", host, "ps", check=False))
                _copy_bootstrapped_bases(host, cross)
                yield {
                    "DOCKER_HOST": host,
                    "SPARKBUILD_NETWORK": "host",
                    "XDG_CACHE_HOME": f"{name}/cache",
                    "XDG_STATE_HOME": f"{name}/state",
                }
            finally:
                daemon.terminate()
                daemon.wait()
                # An engine that has run a container on the host's network leaves this mounted.
                run("umount", "--lazy", folder / "run/netns/default", check=False)
