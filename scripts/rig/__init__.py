"""A cluster on one machine, for tests and benchmarks. It needs root.

Each node has its own network, mounts and processes, a real sshd and a real Docker engine. Only the
hardware is made up: the GPU, the RoCE devices and the memory. The controller is on the management
network, as a laptop would be, and keeps this machine's engine.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from sparkbuild.recipe.lockfile import Lock, Wheel

HERE = Path(__file__).resolve().parent
SPARKBUILD = Path(sys.executable).with_name("sparkbuild")
STAND_IN = HERE / "stand-in"  # A mod that puts a scripted server in vLLM's place.
STAND_IN_WHEELS = ("click", "h11", "uvicorn")
TEAM = 997  # A supplementary group of each node's user.
ENGINE_GROUP = 59998  # It may use the tests' engines. scripts/with-engine has the same number.
RELAY_PORT = 2200
HEADER_BYTES = 120
MTU = 9000
MANAGEMENT_LINK = "enP7s7"
# Each of a Spark's two fast ports shows as two interfaces, each with its RoCE device.
PORTS = (
    {"enp1s0f0np0": "rocep1s0f0", "enP2p1s0f0np0": "roceP2p1s0f0"},
    {"enp1s0f1np1": "rocep1s0f1", "enP2p1s0f1np1": "roceP2p1s0f1"},
)


def run(*command: object, check: bool = True) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if check and done.returncode:
        raise RuntimeError(f"{command}: {done.stdout}{done.stderr}")
    return done.stdout.strip()


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if condition():
            return
        answered = time.monotonic()
        if answered > deadline:
            raise TimeoutError(condition)
        # A condition that starts programs must leave a core for what it waits for.
        time.sleep(min(0.05 + answered - asked, 1))


def cut_down(lock: Lock, names: Sequence[str], extra: Sequence[Wheel] = ()) -> str:
    """The text of a lock with only these of its wheels, for an image that builds in seconds."""
    kept = {}
    for architecture, wheels in lock.wheels.items():
        named = [wheel for wheel in wheels if wheel.name in names]
        kept[architecture] = [*named, *extra]
    return lock.model_copy(update={"wheels": kept}).text()


def safetensors(content: bytes) -> bytes:
    """A sound file of the same size, whose one tensor is the end of `content`."""
    length = len(content) - 8 - HEADER_BYTES
    tensor = {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}
    header = json.dumps({"weight": tensor}).encode().ljust(HEADER_BYTES)
    return HEADER_BYTES.to_bytes(8, "little") + header + content[-length:]


def with_older_docker(path: str) -> str:
    """A PATH whose engine is Debian 13's, if scripts/with-engine has unpacked that."""
    older = os.environ.get("SPARKBUILD_OLDER_DOCKER")
    return f"{older}:{path}" if older else path


class Node:
    def __init__(self, rig: Rig, number: int, containerd: bool, older: bool) -> None:
        self.rig = rig
        self.number = number
        self.containerd = containerd
        self.path = with_older_docker(rig.path) if older else rig.path
        self.name = f"spark{number}"
        self.namespace = f"{rig.namespace}-{number}"
        self.folder = rig.folder / self.name
        self.uid = 999 + number
        self.address = f"10.77.0.{number}"
        self.home = self.folder / "home"
        self.home.mkdir(parents=True)
        os.chown(self.home, self.uid, self.uid)
        (self.folder / "class").mkdir()
        files = {
            "passwd": f"root:x:0:0::/root:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n"
            f"owner:*:{self.uid}:{self.uid}::{self.home}:/bin/sh\n",
            "group": f"root:x:0:\nowner:x:{self.uid}:\ndocker:x:998:owner\nteam:x:{TEAM}:owner\n",
            "daemon.json": json.dumps({"features": {"containerd-snapshotter": containerd}}),
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
        self.set_hardware()
        run("ip", "netns", "add", self.namespace)
        self.ip("link", "set", "lo", "up")
        self.plug(MANAGEMENT_LINK, "management", f"{self.address}/24")
        self.boot()

    def set_hardware(
        self,
        available: float = 117,
        free: float = 115,
        driver: str = "580.95.05",
        cma_free: float = 0,
    ) -> None:
        sizes = {"MemTotal": 121, "MemFree": free, "MemAvailable": available}
        sizes |= {"CmaTotal": 0, "CmaFree": cma_free}
        text = "".join(f"{name}: {int(gib * (1 << 20)):12} kB\n" for name, gib in sizes.items())
        # In place: it is mounted, and a watchdog may be reading it.
        meminfo = os.open(self.folder / "meminfo", os.O_WRONLY | os.O_CREAT, 0o644)
        with os.fdopen(meminfo, "w") as file:
            file.write(text)
        # What nvidia-smi prints. With no driver, it finds no GPU.
        gpu = f"NVIDIA GB10, {driver}, 12.1, [N/A], [N/A]\n" if driver else ""
        (self.folder / "gpu").write_text(gpu)

    def ip(self, *arguments: object) -> str:
        return run("ip", "-n", self.namespace, *arguments)

    def _end_at_the_switch(self, interface: str) -> str:
        return f"{self.number}{interface}"

    def plug(self, interface: str, switch: str, address: str, roce: str = "") -> None:
        self.rig.add_switch(switch)
        end = self._end_at_the_switch(interface)
        near = (interface, "mtu", MTU)
        far = (end, "mtu", MTU, "netns", self.rig.namespace)
        self.ip("link", "add", *near, "type", "veth", "peer", *far)
        self.rig.ip("link", "set", end, "master", switch, "up")
        self.ip("address", "add", address, "dev", interface)
        self.ip("link", "set", interface, "up")
        if roce:
            device = self.folder / "class/infiniband" / roce
            (device / "device/net" / interface).mkdir(parents=True)
            (device / "ports/1").mkdir(parents=True)
            (device / "ports/1/state").write_text("4: ACTIVE\n")

    def links(self) -> list[str]:
        names = [link["ifname"] for link in json.loads(self.ip("-json", "link"))]
        return [name for name in names if name.startswith("en")]

    def unplug_fast_links(self) -> None:
        shutil.rmtree(self.folder / "class/infiniband", ignore_errors=True)
        for interface in set(self.links()) - {MANAGEMENT_LINK}:
            self.ip("link", "delete", interface)

    def set_links(self, state: str) -> None:
        for interface in self.links():
            self.rig.ip("link", "set", self._end_at_the_switch(interface), state)

    def boot(self) -> None:
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}"]
        private = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (self.folder / "log").open("a") as log:
            command = [*enter, *private, str(HERE / "boot"), str(self.folder), self.path]
            self._machine = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_up(self) -> None:
        def is_up() -> str:
            if self._machine.poll() is not None:
                raise RuntimeError((self.folder / "log").read_text())
            return run(*self.rig.enter(), "ssh", self.name, "docker info -f '{{.ID}}'", check=False)

        wait_for(is_up)

    def _first_process(self) -> str:
        pid = self._machine.pid
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()

    def power_off(self) -> None:
        if self._machine.poll() is None:
            os.kill(int(self._first_process()), signal.SIGKILL)
            self._machine.wait()

    def enter(self) -> list[str]:
        """What to put before a command, to run it on this node as root."""
        nsenter = ["nsenter", "--all", f"--target={self._first_process()}"]
        homes = ("XDG_CACHE_HOME", "XDG_STATE_HOME", "HF_HOME")
        own = [f"{name}={self.folder}/root/{name}" for name in homes]
        return [*nsenter, "env", "-u", "DOCKER_HOST", f"PATH={self.path}", *own]

    def docker(self, *arguments: object) -> str:
        return run(*self.enter(), "docker", *arguments)

    def containers(self) -> list[str]:
        return self.docker("ps", "--all", "--quiet").split()

    def received(self, interface: str) -> int:
        [link] = json.loads(self.ip("-json", "-stats", "link", "show", interface))
        return int(link["stats64"]["rx"]["bytes"])


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.namespace = folder.name
        self.nodes: list[Node] = []
        self._switches: set[str] = set()
        folder.chmod(0o755)
        shutil.copytree(HERE / "bin", folder / "bin")
        run(HERE / "unpack-sshd", folder)
        programs = [str(shutil.which(name)) for name in ("dockerd", "docker", "runc")]
        engine_folders = dict.fromkeys(str(Path(program).parent) for program in programs)
        self.path = ":".join(
            [str(folder / "bin"), *engine_folders, "/usr/sbin:/usr/bin:/sbin:/bin"]
        )
        for key in ("host_key", "key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        run("ip", "netns", "add", self.namespace)
        self.ip("link", "set", "lo", "up")
        self.add_switch("management")
        self.ip("address", "add", "10.77.0.254/24", "dev", "management")

    def configure_ssh(self, relay_port: int | None = None) -> None:
        hosts = ""
        for index, node in enumerate(self.nodes):
            hosts += f"Host {node.name}\n"
            if relay_port:
                hosts += f"  HostName 127.0.0.1\n  Port {relay_port + index}\n"
            else:
                hosts += f"  HostName {node.address}\n"
        (self.folder / "ssh_config").write_text(
            f"{hosts}Host *\n  User owner\n  IdentityFile {self.folder}/key\n  IdentitiesOnly yes\n"
            f"  UserKnownHostsFile {self.folder}/known_hosts\n  ConnectTimeout 5\n"
        )

    @contextmanager
    def delayed(self, seconds: float) -> Iterator[None]:
        """Each way, between the controller and every node."""
        relay = [sys.executable, str(HERE / "delay.py"), str(seconds), str(RELAY_PORT)]
        command = [*self.enter(), *relay, *(node.address for node in self.nodes)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout and process.stdout.readline()
                self.configure_ssh(RELAY_PORT)
                yield
            finally:
                self.configure_ssh()
                process.kill()

    def ip(self, *arguments: object) -> str:
        return run("ip", "-n", self.namespace, *arguments)

    def add_switch(self, name: str) -> None:
        if name not in self._switches:
            self._switches.add(name)
            self.ip("link", "add", name, "up", "type", "bridge")

    def wire(self, cables: Mapping[int, Sequence[tuple[int, int]]]) -> None:
        """For each cable or switch, by its number, the nodes on it and their ports."""
        for node in self.nodes:
            node.unplug_fast_links()
        for cable, ends in cables.items():
            for index, port in ends:
                node = self.nodes[index]
                for twin, (interface, roce) in enumerate(PORTS[port].items()):
                    address = f"10.{cable}.{twin}.{node.number}/24"
                    node.plug(interface, f"fast{cable}-{twin}", address, roce)

    def wire_switch(self) -> None:
        """Neighbours use different ports, so that no interface's name holds for all."""
        self.wire({1: [(index, index % 2) for index in range(len(self.nodes))]})

    def wire_mesh(self) -> None:
        """Three nodes in a ring: each cable goes from a first port to the next node's second."""
        self.wire({cable + 1: [(cable, 0), ((cable + 1) % 3, 1)] for cable in range(3)})

    def enter(self) -> list[str]:
        """What to put before a command, to run it as the controller."""
        return ["nsenter", f"--net=/run/netns/{self.namespace}", "env", f"PATH={self.path}"]

    def beside_the_engine(self) -> list[str]:
        """As `enter`, but only ssh is on the management network.

        The command shares its loopback with this machine's engine, as on a real controller.
        """
        ssh = self.folder / "from-outside/ssh"
        ssh.parent.mkdir(exist_ok=True)
        ssh.write_text(f'#!/bin/sh\nexec {shlex.join(self.enter())} ssh "$@"\n')
        ssh.chmod(0o755)
        return ["env", f"PATH={ssh.parent}:{self.path}"]


@contextmanager
def cluster(size: int, containerd: Sequence[int] = (), older: Sequence[int] = ()) -> Iterator[Rig]:
    """The lists name the nodes with that image store, and with an older Docker, counting from 0."""
    # Not under a private temporary folder: the nodes' users must reach their homes.
    folder = Path(tempfile.mkdtemp(prefix="sparkbuild-rig-", dir="/var/tmp"))
    nodes: list[Node] = []
    try:
        rig = Rig(folder)
        rig.nodes = nodes
        for index in range(size):
            nodes.append(Node(rig, index + 1, index in containerd, index in older))
        rig.configure_ssh()
        rig.wire_switch()
        for node in nodes:
            node.wait_until_up()
        yield rig
    finally:
        for node in nodes:
            node.power_off()
        for namespace in Path("/run/netns").glob(f"{folder.name}*"):
            run("ip", "netns", "delete", namespace.name)
        shutil.rmtree(folder)
