"""Sending a folder, such as a model or compiled modules, to nodes. Each gets only what it lacks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from sparkbuild.cluster import transfer
from sparkbuild.cluster.connection import results
from sparkbuild.cluster.transfer import Leg, Peer
from sparkbuild.errors import HostError
from sparkbuild.node import folder_files, models, streams
from sparkbuild.node.folder_files import Files, FolderContents, FolderPlace

STREAMS = 4  # For each node: one stream's hashing is slower than the link and the disk.
BYTES_FOR_ANOTHER_STREAM = 64 << 20


def _fingerprints(contents: FolderContents) -> set[tuple[str, int, str]]:
    return {(name, file["size"], file["sha256"]) for name, file in contents["files"].items()}


def same_files(original: FolderContents, copy: FolderContents) -> bool:
    if original["commit"] != copy["commit"]:
        return False
    if original["commit"]:  # Someone may have downloaded more of a repository than vLLM reads.
        return _fingerprints(original) <= _fingerprints(copy)
    return _fingerprints(original) == _fingerprints(copy)


def _total_size(names: list[str], files: Files) -> int:
    return sum(files[name]["size"] for name in names)


def _shares(names: list[str], files: Files) -> list[Files]:
    """The files for each stream. Dealing them out from the biggest down keeps the streams even."""
    biggest_first = sorted(names, key=lambda name: -files[name]["size"])
    worthwhile = 1 + _total_size(names, files) // BYTES_FOR_ANOTHER_STREAM
    count = min(STREAMS, len(names), worthwhile)
    shares: list[Files] = [{} for _ in range(count)]
    for position, name in enumerate(biggest_first):
        shares[position % count][name] = files[name]
    return shares


def _send_round(
    legs: list[Leg],
    places: Mapping[Peer, FolderPlace],
    held: Mapping[Peer, Files],
    lacking: Mapping[Peer, list[str]],
    advance: transfer.Progress,
) -> None:
    receiving = []
    sending = []
    for leg in legs:
        place = places[leg.target]
        # The sender's own list, because it says where that node keeps each file.
        for share in _shares(lacking[leg.target], held[leg.source]):
            route = leg.open_route()
            receiving.append(
                leg.target.node.call(streams.receive_files, route["port"], place, share)
            )
            sending.append(leg.source.node.stream(advance, streams.send_files, route, share))
    transfer.wait_for_both_ends(receiving, sending)


def _lacking(
    peers: Sequence[Peer], places: Mapping[Peer, FolderPlace], files: Files
) -> dict[Peer, list[str]]:
    asked = results(peer.node.call(folder_files.lacking, places[peer], files) for peer in peers)
    return dict(zip(peers, asked, strict=True))


def _finish(
    what: str, arrived: list[Peer], places: Mapping[Peer, FolderPlace], original: FolderContents
) -> dict[Peer, FolderContents]:
    """Return what these nodes hold now, which is checked against the original."""
    files = original["files"]
    copies = results(peer.node.call(folder_files.finish, places[peer], files) for peer in arrived)
    finished = dict(zip(arrived, copies, strict=True))
    for peer, copy in finished.items():
        if not same_files(original, copy):
            remedy = f"Delete {copy['folder']} there, and try again."
            raise HostError(f"{peer.host}: after the copy, the {what} still differs", remedy)
    return finished


def send_folder(
    what: str,
    source: Peer,
    places: Mapping[Peer, FolderPlace],
    contents: Mapping[Peer, FolderContents],
) -> Counter[str]:
    """Give each node of `places` the source's files. Return the bytes that each was sent.

    `contents` is what those nodes and the source have now, with hashes. `what` is for messages.
    """
    held = dict(contents)
    original = held[source]
    files = original["files"]
    differing = [peer for peer in places if not same_files(original, held[peer])]
    lacking = _lacking(differing, places, files)
    disk_name = "hub" if original["commit"] else "cache"
    for peer, names in lacking.items():  # Before any node is sent anything.
        transfer.require_room(peer, disk_name, _total_size(names, files))

    # These have every file's bytes, but lack a link to some, or have a file too many.
    untidy = [peer for peer in differing if not lacking[peer]]
    held |= _finish(what, untidy, places, original)

    targets = [peer for peer in differing if lacking[peer]]
    other_holders = [peer for peer in places if peer is not source and peer not in targets]
    sent: Counter[str] = Counter()
    for legs in transfer.rounds([source, *other_holders], targets):
        senders = {leg.source: held[leg.source]["files"] for leg in legs}
        total = sum(_total_size(lacking[leg.target], files) for leg in legs)
        with transfer.progress(what, legs, sent, total) as advance:
            _send_round(legs, places, senders, lacking, advance)
        held |= _finish(what, [leg.target for leg in legs], places, original)
    return sent


def _with_hashes(files: Files) -> Files:
    return {name: file for name, file in files.items() if file["sha256"]}


def send_as_they_come(
    source: Peer,
    peers: Sequence[Peer],
    place: FolderPlace,
    expected: Files,
    batches: Iterable[Files],
) -> Counter[str]:
    """Give the other nodes a repository's blobs, while the source is still downloading it.

    Each batch is some of `expected` that the source now has. This waits for all of them. A file
    whose hash is not known yet is left to `send_model`, and so are the links to the blobs.
    """
    places = dict.fromkeys(peers, place)
    expected = _with_hashes(expected)
    lacking = _lacking([peer for peer in peers if peer is not source], places, expected)
    targets = [peer for peer, names in lacking.items() if names]
    holders = [source, *(peer for peer, names in lacking.items() if not names)]
    # Once for all batches, as it tries each link.
    rounds = list(transfer.rounds(holders, targets))
    total = sum(_total_size(names, expected) for names in lacking.values())
    sent: Counter[str] = Counter()
    with transfer.progress("weights", list(chain(*rounds)), sent, total) as advance:
        for batch in batches:
            due = {peer: [name for name in lacking[peer] if name in batch] for peer in targets}
            for legs in rounds:
                senders = {
                    peer: peer.node.call(folder_files.as_stored, place, batch).result()
                    for peer in {leg.source for leg in legs}
                }
                _send_round(legs, places, senders, due, advance)
    return sent


def send_model(
    index: int, wanted: Callable[[bool], models.Wanted], source: Peer, peers: Sequence[Peer]
) -> Counter[str]:
    """Send a model's folder, and bring the nodes' facts about that model up to date.

    `index` is the model's place in each peer's facts, and `wanted` names it for this machine
    or for another.
    """
    before = {peer: peer.facts["models"][index] for peer in (source, *peers)}
    original = before[source]
    places: dict[Peer, models.Wanted] = {}
    for peer in peers:
        places[peer] = {**wanted(peer.node.local), "commit": original["commit"]}

    sent = send_folder("model", source, places, before)

    changed = [peer for peer in peers if not same_files(original, before[peer])]
    copies = results(peer.node.call(models.describe, places[peer]) for peer in changed)
    for peer, copy in zip(changed, copies, strict=True):
        peer.facts["models"][index] = copy
    return sent
