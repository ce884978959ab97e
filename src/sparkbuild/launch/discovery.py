"""Finding deployments by their containers' labels, on every node that may have one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from sparkbuild import terminal
from sparkbuild.cluster import remembered, ssh
from sparkbuild.cluster.connection import Node, connected
from sparkbuild.errors import HostError, UsageError, did_you_mean
from sparkbuild.node import containers
from sparkbuild.node.labels import Container, Details

# Containers by their deployment's name and launch, and then by rank.
Launches = dict[tuple[str, str], dict[int, tuple[Node, Container]]]


@dataclass
class Found:
    name: str
    members: list[tuple[Node, Container]]  # By rank.

    @property
    def details(self) -> Details:
        _, container = self.members[0]
        return container["details"]

    @property
    def absent_hosts(self) -> list[str]:
        ranks = {container["details"]["rank"] for _, container in self.members}
        return [host for rank, host in enumerate(self.details["nodes"]) if rank not in ranks]


@dataclass
class Search:
    deployments: list[Found] = field(default_factory=list)
    answered: list[str] = field(default_factory=list)
    failures: dict[str, HostError] = field(default_factory=dict)

    def report_failures(self) -> None:
        if not self.answered:
            raise next(iter(self.failures.values()))
        for error in self.failures.values():
            terminal.notice(f"{error}. {error.remedy}")

    def choose(self, name: str | None, verb: str) -> list[Found]:
        """Those of this name, or the only one."""
        names = sorted({found.name for found in self.deployments})
        if name is None and len(names) > 1:
            raise UsageError(
                f"there are several: {', '.join(names)}", f"Name one: sparkbuild {verb} {names[0]}"
            )
        return [found for found in self.deployments if name in (None, found.name)]

    def no_such(self, name: str) -> UsageError:
        names = [found.name for found in self.deployments]
        hint = did_you_mean(name, names, "'sparkbuild status' lists them; --nodes looks elsewhere.")
        return UsageError(f"there is no deployment named {name}", hint)


def _deployments(seen: Iterable[tuple[Node, Container]]) -> list[Found]:
    launches: Launches = {}
    for node, container in seen:
        details = container["details"]
        by_rank = launches.setdefault((container["deployment"], details["launch"]), {})
        by_rank[details["rank"]] = node, container
    deployments = []
    for (name, _), by_rank in sorted(launches.items()):
        members = [by_rank[rank] for rank in sorted(by_rank)]
        deployments.append(Found(name, members))
    return deployments


def hosts_to_search(named: Sequence[str]) -> list[str]:
    return ssh.parse_hosts(named) or [ssh.HERE, *remembered.busy_hosts(), *remembered.cluster()]


@contextmanager
def search(named: Sequence[str]) -> Iterator[Search]:
    hosts = hosts_to_search(named)
    result = Search()
    seen: dict[str, tuple[Node, Container]] = {}  # By id, as one machine may have two names.
    with ExitStack() as connections:
        while hosts:
            nodes = connections.enter_context(connected(list(dict.fromkeys(hosts))))
            answers = [node.call(containers.ours) for node in nodes]
            for node, answer in zip(nodes, answers, strict=True):
                try:
                    for container in answer.result():
                        seen.setdefault(container["id"], (node, container))
                    result.answered.append(node.host)
                except HostError as error:
                    result.failures[node.host] = error
            result.deployments = _deployments(seen.values())
            # A label names its deployment's other nodes, even if it was launched from elsewhere.
            absent: set[str] = set()
            for found in result.deployments:
                absent.update(found.absent_hosts)
            asked = {*result.answered, *result.failures}
            hosts = ssh.parse_hosts(sorted(absent - asked))
        yield result
