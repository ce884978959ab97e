"""What copying an image and copying a folder share: who sends to whom, and by which way.

Nodes that share a RoCE link copy straight over it, from whichever has the content. Any other
node is reached from this machine through ssh, and then passes the content on.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sparkbuild import terminal
from sparkbuild.cluster import ssh, topology
from sparkbuild.cluster.connection import Node, results
from sparkbuild.errors import HostError, PrerequisiteError
from sparkbuild.node import streams
from sparkbuild.node.facts import Facts

SPARE_BYTES = 1 << 30
# What one end of a copy says when the other end has failed.
VAGUE_ERRORS = ("broke off", "cut short", "unexpected EOF")

Progress = Callable[[Any], None]


@dataclass(eq=False)
class Peer:
    """A node that has answered, with what it said of itself."""

    node: Node
    facts: Facts

    @property
    def host(self) -> str:
        return self.node.host


@dataclass(frozen=True)
class Leg:
    """One node's copy to another."""

    source: Peer
    target: Peer
    address: str | None  # The target's, on a fast link. None for ssh.

    def open_route(self) -> streams.Route:
        """Have the target listen for one stream."""
        host = self.target.host
        address = self.address or "127.0.0.1"
        port, token = self.target.node.call(streams.listen, address).result()
        direct = self.address or self.target.node.local
        tunnel = [] if direct else ssh.tunnel(host, port)
        return {"host": host, "address": address, "port": port, "token": token, "tunnel": tunnel}


def _fast_addresses(source: Peer, target: Peer) -> list[str]:
    interfaces = {peer.host: peer.facts["interfaces"] for peer in (source, target)}
    return topology.fast_addresses(interfaces, source.host, target.host)


def _is_linked(holders: Sequence[Peer], target: Peer) -> bool:
    return any(_fast_addresses(holder, target) for holder in holders)


def can_spread(holders: Sequence[Peer], targets: Sequence[Peer]) -> bool:
    """Whether the nodes can do without this machine's copy."""
    return all(_is_linked(holders, target) for target in targets)


def _fast_leg(holders: Sequence[Peer], target: Peer) -> Leg | None:
    for source in holders:
        for address in _fast_addresses(source, target):
            port, _ = target.node.call(streams.listen, address).result()
            if source.node.call(streams.reaches, address, port).result():
                return Leg(source, target, address)
            terminal.notice(f"{source.host} cannot reach {target.host} at {address}.")
    return None


def _ssh_legs(holders: Sequence[Peer], targets: Sequence[Peer]) -> list[Leg]:
    """A target that is linked to one of these waits, and gets its copy from that one."""
    here = next((holder for holder in holders if holder.node.local), None)
    if here is None:
        message = f"no node that has the content can reach {targets[0].host}"
        raise HostError(message, "Check the fast links, and any firewall on them.")
    chosen: list[Peer] = []
    for target in targets:
        if not _is_linked(chosen, target):
            chosen.append(target)
    return [Leg(here, target, None) for target in chosen]


def rounds(holders: list[Peer], targets: list[Peer]) -> Iterator[list[Leg]]:
    """The legs that can run at once. One round's targets may be the next one's sources."""
    while targets:
        legs = []
        for target in targets:
            if leg := _fast_leg(holders, target):
                legs.append(leg)
        if not legs:
            legs = _ssh_legs(holders, targets)
        yield legs
        holders = holders + [leg.target for leg in legs]
        targets = [target for target in targets if target not in holders]


@contextmanager
def progress(what: str, legs: list[Leg], sent: Counter[str], total: int = 0) -> Iterator[Progress]:
    """A handler for the senders' events, which shows them and adds them to `sent`.

    `total` is the bytes that these legs will move, if that is known.
    """
    start = time.monotonic()
    hosts = [leg.target.host for leg in legs]
    sent_before = sum(sent[host] for host in hosts)
    title = f"Copying the {what} to {terminal.some(hosts, most=3)}" if legs else ""
    with terminal.Stages(title, own_outcomes=True) as stages:

        def advance(event: tuple[str, int]) -> None:
            host, more_bytes = event
            sent[host] += more_bytes
            stages.working(f"{what} to {host}", terminal.size(sent[host]))
            moved = sum(sent[each] for each in hosts) - sent_before
            stages.job.doing = terminal.size(moved)
            if total:
                stages.job.measure(moved, total)

        yield advance
        for leg in legs:
            host = leg.target.host
            seconds = time.monotonic() - start
            way = f"from {leg.source.host} to {leg.address}" if leg.address else "through ssh"
            outcome = f"{terminal.size(sent[host])} in {seconds:.1f} s, {way}"
            stages.finished(f"{what} to {host}", outcome)


def _is_vague(error: BaseException) -> bool:
    return any(words in str(error) for words in VAGUE_ERRORS)


def wait_for_both_ends(receiving: list[Future[None]], sending: list[Future[None]]) -> None:
    ends = receiving + sending
    try:
        results(ends)
    except HostError:
        # One end usually sees only a closed connection, and the other knows why.
        time.sleep(0.5)
        outcomes = [end.exception() for end in ends if end.done()]
        errors = [error for error in outcomes if error]
        raise min(errors, key=_is_vague) from None


def require_room(peer: Peer, disk_name: str, needed: int) -> None:
    disk = peer.facts["disks"][disk_name]
    if needed and disk["free"] < needed + SPARE_BYTES:
        raise PrerequisiteError(
            f"{peer.host}: the copy needs {terminal.size(needed + SPARE_BYTES)} in "
            f"{disk['folder']}, and {terminal.size(disk['free'])} is free",
            "Free some space there.",
        )
