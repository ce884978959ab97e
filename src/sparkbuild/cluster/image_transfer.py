"""Sending an image to nodes. Each gets only the layers that it lacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sparkbuild import terminal
from sparkbuild.cluster import transfer
from sparkbuild.cluster.connection import NodeLostError, connected, results
from sparkbuild.cluster.transfer import Leg, Peer
from sparkbuild.errors import HostError
from sparkbuild.node import engine_push, facts, layers, streams, top_layers

# Up to this share of an image, its top layers are exported alone. The classic store compresses
# them for that, which takes about five times as long as `docker save` does for the same bytes.
SMALL_SHARE = 0.2


@dataclass(frozen=True)
class Lack:
    layers_held: int
    unpacked_bytes: int  # Of the rest.
    is_small: bool

    @property
    def disk_bytes(self) -> int:
        """Twice, because the engine holds the archive while it unpacks it."""
        return 2 * self.unpacked_bytes


def has_content(peer: Peer, image: layers.NodeImage) -> bool:
    own = peer.facts["image"]
    return own is not None and own["content"] == image["content"]


def holds(peer: Peer, image: layers.NodeImage) -> bool:
    """A copy that lacks some of its source's files does not count."""
    own = peer.facts["image"]
    if own is None or not has_content(peer, image):
        return False
    return own["whole"] or not image["whole"]


def _image_of(source: Peer) -> layers.NodeImage:
    image = source.facts["image"]
    assert image
    return image


def split_by_image(source: Peer, peers: Sequence[Peer]) -> tuple[list[Peer], list[Peer]]:
    """Those that hold the source's image, itself first, and those that do not."""
    image = _image_of(source)
    lacking = [peer for peer in peers if not holds(peer, image)]
    other_holders = [peer for peer in peers if peer is not source and peer not in lacking]
    return [source, *other_holders], lacking


def _lack(source: Peer, layers_held: int) -> Lack:
    image = _image_of(source)
    sizes = source.node.call(layers.sizes, image["id"]).result()
    lacking = sum(sizes[: len(image["layers"]) - layers_held])
    is_small = layers_held > 0 and lacking <= SMALL_SHARE * sum(sizes)
    return Lack(layers_held, lacking, is_small)


def lacking_layers(source: Peer, peers: Sequence[Peer]) -> dict[Peer, Lack]:
    image = _image_of(source)
    _, targets = split_by_image(source, peers)
    if not targets:
        return {}
    shared = results(peer.node.call(layers.shared, image["layers"]) for peer in targets)
    lacks = {count: _lack(source, count) for count in set(shared)}
    return {peer: lacks[count] for peer, count in zip(targets, shared, strict=True)}


def staged_bytes(source: Peer, lacks: Iterable[Lack]) -> int:
    """The classic store writes out a whole image before it sends any of it."""
    if source.facts["engine"]["containerd_store"] or all(lack.is_small for lack in lacks):
        return 0
    return _image_of(source)["size"]


def _held(target: Peer, bottom: list[str]) -> top_layers.Held:
    files = None
    if target.facts["engine"]["containerd_store"]:
        files = target.node.call(engine_push.stored_files, bottom).result()
    return {"count": len(bottom), "files": files}


def _export_top(
    name: str, image: layers.NodeImage, source: Peer, lacks: dict[Peer, Lack]
) -> dict[Peer, top_layers.Held] | None:
    """What each target holds, if the source now has the rest ready without the whole image."""
    if not all(lack.is_small for lack in lacks.values()):
        return None
    counts = {target: lack.layers_held for target, lack in lacks.items()}
    try:
        held = {target: _held(target, image["layers"][:count]) for target, count in counts.items()}
        source.node.call(top_layers.export, name, min(counts.values())).result()
    except NodeLostError:
        raise
    except HostError as obstacle:
        terminal.notice(f"notice: {obstacle}. So the whole image is exported, which takes longer.")
        return None
    return held


def _prepare_sender(
    name: str, image: layers.NodeImage, legs: list[Leg], lacks: dict[Peer, Lack]
) -> tuple[Callable[..., None], dict[Peer, Any]]:
    """For the legs of one source: the function that sends, and what it is told of each target."""
    source = legs[0].source
    its_lacks = {leg.target: lacks[leg.target] for leg in legs}
    if held := _export_top(name, image, source, its_lacks):
        return streams.send_top_layers, held
    if not source.facts["engine"]["containerd_store"]:
        # The engine stages its export.
        transfer.require_room(source, "engine", image["size"])
    return streams.send_image, {target: lack.layers_held for target, lack in its_lacks.items()}


def _send_layers(
    name: str, image: layers.NodeImage, legs: list[Leg], lacks: dict[Peer, Lack], sent: Counter[str]
) -> list[Leg]:
    """Return the legs whose targets still do not hold the image."""
    legs_by_source = defaultdict(list)
    for leg in legs:
        transfer.require_room(leg.target, "engine", lacks[leg.target].disk_bytes)
        legs_by_source[leg.source].append(leg)

    senders = []
    port_by_target = {}
    for source, its_legs in legs_by_source.items():
        send, held = _prepare_sender(name, image, its_legs, lacks)
        routes = []
        for leg in its_legs:
            route = leg.open_route()
            port_by_target[leg.target] = route["port"]
            routes.append((held[leg.target], route))
        senders.append((source, send, routes))

    # Unpacked, so layers that travel compressed arrive sooner than this foretells.
    total = sum(lacks[leg.target].unpacked_bytes for leg in legs)
    with transfer.progress("image", legs, sent, total) as advance:
        receiving = []
        for target, port in port_by_target.items():
            receiving.append(target.node.call(streams.receive_image, port))
        sending = []
        for source, send, routes in senders:
            sending.append(source.node.stream(advance, send, name, routes))
        transfer.wait_for_both_ends(receiving, sending)

    copies = results(target.node.call(layers.describe, name) for target in port_by_target)
    for target, copy in zip(port_by_target, copies, strict=True):
        target.facts["image"] = copy
    return [leg for leg in legs if not holds(leg.target, image)]


def send_image(name: str, source: Peer, peers: Sequence[Peer]) -> Counter[str]:
    """Return the bytes that each node was sent."""
    image = _image_of(source)
    holders, targets = split_by_image(source, peers)
    lacks = lacking_layers(source, peers)
    for peer, lack in lacks.items():  # Before any node is sent anything.
        transfer.require_room(peer, "engine", lack.disk_bytes)
    sent: Counter[str] = Counter()
    for legs in transfer.rounds(holders, targets):
        unfinished = _send_layers(name, image, legs, lacks, sent)
        if unfinished:
            # The containerd store keeps each layer as the file that it came in, and does not tell
            # which files it has. The same layer may have come to it compressed in another way.
            hosts = ", ".join(leg.target.host for leg in unfinished)
            terminal.notice(f"The layers on {hosts} are packed differently, so all are sent.")
            everything = dict.fromkeys(targets, _lack(source, layers_held=0))
            unfinished = _send_layers(name, image, unfinished, everything, sent)
        if unfinished:
            leg = unfinished[0]
            remedy = f"Check that 'docker save {name}' works on {leg.source.host}, and try again."
            raise HostError(f"{leg.target.host}: after the copy, {name} still differs", remedy)
    return sent


def copy_image(name: str, tags: Sequence[str], hosts: Sequence[str]) -> dict[str, int]:
    """From this machine, with more tags. Return the bytes that each host was sent."""
    with connected(hosts, with_this_machine=True) as nodes:
        gathered = results(node.call(facts.gather, name, linked=True) for node in nodes)
        peers = [Peer(node, found) for node, found in zip(nodes, gathered, strict=True)]
        here = next(peer for peer in peers if peer.node.local)
        sent = send_image(name, here, peers)
        results(node.call(layers.tag, name, list(tags)) for node in nodes)
    terminal.notice(f"It is on {', '.join(hosts)}.")
    return {host: sent[host] for host in hosts}
