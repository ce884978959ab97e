"""What one command leaves for the next: the node list, and every node that may hold a server."""

from collections.abc import Sequence

from sparkbuild import paths
from sparkbuild.cluster import ssh


def _read(name: str) -> list[str]:
    file = paths.state() / name
    return ssh.parse_hosts(file.read_text().split()) if file.exists() else []


def _write(name: str, hosts: Sequence[str]) -> None:
    with paths.replacing(paths.state() / name) as partial:
        partial.write_text("".join(f"{host}\n" for host in dict.fromkeys(hosts)))


def cluster() -> list[str]:
    return _read("nodes")


def remember_cluster(hosts: Sequence[str]) -> None:
    _write("nodes", hosts)


def busy_hosts() -> list[str]:
    return _read("busy-nodes")


def mark_busy(hosts: Sequence[str]) -> None:
    _write("busy-nodes", [*busy_hosts(), *hosts])


def mark_idle(hosts: Sequence[str]) -> None:
    _write("busy-nodes", [host for host in busy_hosts() if host not in hosts])
