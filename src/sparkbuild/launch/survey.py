"""Gathering what the checks need: every node's facts at once, and what the hub has of the rest."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from sparkbuild.cluster import folder_transfer, image_transfer, transfer
from sparkbuild.cluster.connection import Node, results
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import HostError, SparkbuildError
from sparkbuild.launch.assets import hub_token, model_of, not_whole
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.shape import Model, shipped_model
from sparkbuild.node import facts, folder_files, hub_cache, models
lazy from sparkbuild.launch import hub  # Slow to import, and a model that is here needs none.

if TYPE_CHECKING:  # Not a lazy import, which @dataclass would resolve.
    from sparkbuild.launch.hub import Listing

# A node tries a port by taking it, so two surveys at once could each find it taken.
_asking = threading.Lock()


@dataclass
class Survey:
    peers: list[Peer]  # The deployment's nodes that answered, in order.
    here: Peer | None  # This machine, which builds and downloads. It need not be one of them.
    failures: dict[str, SparkbuildError]  # By host.
    # For each asset, by its place: who has it whole, what the hub lists, or why neither.
    sources: dict[int, Peer | Listing | SparkbuildError] = field(default_factory=dict)
    image_bytes: dict[Peer, int] = field(default_factory=dict)  # The disk that the image needs.
    # For each machine and asset: what has yet to be downloaded or received.
    asset_bytes: dict[tuple[Peer, int], int] = field(default_factory=dict)
    models: list[Model] = field(default_factory=list)  # Empty if the main one is unknown.
    # For an asset that no node has whole: the other commits of it that one has.
    whole_commits: dict[int, list[str]] = field(default_factory=dict)
    unwritable: dict[Peer, list[str]] = field(default_factory=dict)  # In a Hugging Face cache.

    @property
    def machines(self) -> list[Peer]:
        """This one, and the deployment's nodes."""
        return list(dict.fromkeys(peer for peer in (self.here, *self.peers) if peer))

    @property
    def downloads(self) -> list[Listing]:
        """What this machine has to fetch from the hub."""
        sources = self.sources.values()
        return [source for source in sources if not isinstance(source, Peer | SparkbuildError)]


def image_source(survey: Survey) -> Peer | None:
    """Who has the image: this machine, if it does."""
    for peer in survey.machines:
        if peer.facts["image"]:
            return peer
    return None


def _host_paths(deployment: Deployment) -> list[str]:
    sources = [mount.partition(":")[0] for mount in deployment.mounts]
    return [source for source in sources if source.startswith(("~", "/"))]  # Not named volumes.


def lacking_copies(original: models.Copy, index: int, survey: Survey) -> list[Peer]:
    """The nodes whose copy of this asset differs."""
    copies = {peer: peer.facts["models"][index] for peer in survey.peers}
    return [peer for peer, copy in copies.items() if not folder_transfer.same_files(original, copy)]


def _can_give_to_all(copy: models.Copy, index: int, survey: Survey) -> bool:
    others = lacking_copies(copy, index, survey)
    holders = [peer for peer in survey.peers if peer not in others]
    return transfer.can_spread(holders, others)


def _source(deployment: Deployment, index: int, survey: Survey) -> Peer | Listing:
    """Where an asset will come from: this machine, or else a node, or else the hub."""
    asset = deployment.assets[index]
    assert survey.here
    own = survey.here.facts["models"][index]
    if own["complete"]:
        return survey.here
    if asset.is_local or (own["damaged"] and survey.here in survey.peers):
        raise not_whole(asset, own)
    for peer in survey.peers:
        copy = peer.facts["models"][index]
        if copy["complete"] and _can_give_to_all(copy, index, survey):
            return peer
    if own["damaged"]:  # A download would take the file for finished.
        raise not_whole(asset, own)
    return hub.look_up(asset, hub_token(deployment.secrets))


def _compare_at_one_commit(deployment: Deployment, index: int, survey: Survey, commit: str) -> None:
    """A node's own branch may be at another commit than the one that is to be served."""
    wanted = deployment.assets[index].wanted(on_this_machine=False, hashed=True, commit=commit)
    others = [peer for peer in survey.peers if peer.facts["models"][index]["commit"] != commit]
    copies = results(peer.node.call(models.describe, wanted) for peer in others)
    for peer, copy in zip(others, copies, strict=True):
        peer.facts["models"][index] = copy


def _examine_caches(deployment: Deployment, index: int, survey: Survey) -> None:
    """For an asset from the hub: what the nodes have instead, and whether it can arrive."""
    assert survey.here
    asset = deployment.assets[index]
    source = survey.sources[index]
    everyone = survey.machines
    if isinstance(source, Peer):
        original = source.facts["models"][index]
        commit = original["commit"]
        _compare_at_one_commit(deployment, index, survey, commit)
        receivers = lacking_copies(original, index, survey)
    else:
        wanted = asset.wanted(on_this_machine=False, hashed=False)
        found = results(peer.node.call(models.whole_commits, wanted) for peer in everyone)
        survey.whole_commits[index] = list(dict.fromkeys(chain.from_iterable(found)))
        if isinstance(source, SparkbuildError):
            return
        commit = source.commit
        receivers = everyone
    for peer in receivers:
        downloads = peer is survey.here and not isinstance(source, Peer)
        blocked = peer.node.call(hub_cache.unwritable, asset.source, commit, downloads).result()
        survey.unwritable.setdefault(peer, []).extend(blocked)


def ask_nodes(deployment: Deployment, nodes: Sequence[Node], of_assets: bool = True) -> Survey:
    assets = deployment.assets if of_assets else []
    alone = len(nodes) == 1
    asked = [
        node.call(
            facts.gather,
            deployment.image,
            linked=not alone,
            wanted=[asset.wanted(node.local, hashed=not alone) for asset in assets],
            address=deployment.endpoint.address,
            ports=deployment.ports(rank),
            paths=_host_paths(deployment),
        )
        for rank, node in enumerate(nodes)
    ]
    survey = Survey(peers=[], here=None, failures={})
    for rank, (node, future) in enumerate(zip(nodes, asked, strict=True)):
        try:
            peer = Peer(node, future.result())
        except HostError as error:
            survey.failures[node.host] = error
            continue
        if rank < deployment.placement.size:
            survey.peers.append(peer)
        if node.local:
            survey.here = peer
    return survey


def _locate(deployment: Deployment, index: int, survey: Survey) -> Model | None:
    """Note where an asset will come from, and return what is known of it as a model."""
    try:
        source = _source(deployment, index, survey)
        survey.sources[index] = source
        if isinstance(source, Peer):
            return model_of(source.facts["models"][index])
        return source.model
    except SparkbuildError as error:
        survey.sources[index] = error
        return shipped_model(deployment.assets[index].source)


def _survey_assets(deployment: Deployment, survey: Survey) -> None:
    known: list[Model | None] = []
    for index, asset in enumerate(deployment.assets):
        model = _locate(deployment, index, survey)
        if not asset.is_local:
            _examine_caches(deployment, index, survey)
        if "weights" in asset.needs:
            known.append(model)
    if known[0]:  # A draft model alone says nothing of the memory.
        survey.models = [model for model in known if model]


def _count_asset_bytes(deployment: Deployment, index: int, survey: Survey) -> None:
    assert survey.here
    source = survey.sources[index]
    if isinstance(source, SparkbuildError):
        return
    if isinstance(source, Peer):
        original = source.facts["models"][index]
        commit, files = original["commit"], original["files"]
        receivers = lacking_copies(original, index, survey)
    else:
        commit, files = source.commit, source.entries(source.files)
        receivers = [peer for peer in survey.peers if peer is not survey.here]
        survey.asset_bytes[survey.here, index] = source.missing_bytes
    asked = []
    for peer in receivers:
        place = deployment.assets[index].wanted(peer.node.local, hashed=False, commit=commit)
        asked.append(peer.node.call(folder_files.bytes_to_arrive, place, files))
    for peer, count in zip(receivers, results(asked), strict=True):
        survey.asset_bytes[peer, index] = count


def _count_bytes(deployment: Deployment, survey: Survey) -> None:
    """After the nodes have said what is free, so that nothing which is arriving counts twice."""
    if holder := image_source(survey):
        lacks = image_transfer.lacking_layers(holder, survey.peers)
        survey.image_bytes = {peer: lack.disk_bytes for peer, lack in lacks.items()}
        if holder is survey.here and survey.downloads:  # By itself, a copy makes its own check.
            survey.image_bytes[holder] = image_transfer.staged_bytes(holder, lacks.values())
    for index in survey.sources:
        _count_asset_bytes(deployment, index, survey)


def take_survey(deployment: Deployment, nodes: Sequence[Node]) -> Survey:
    """`nodes` are the deployment's, then this machine if it is not among them."""
    with _asking:
        survey = ask_nodes(deployment, nodes)
    if survey.here:
        _survey_assets(deployment, survey)
    _count_bytes(deployment, survey)
    return survey


def with_new_facts(deployment: Deployment, nodes: Sequence[Node], earlier: Survey) -> Survey:
    """For while the assets' files are arriving: where they come from stays as it was decided."""
    with _asking:
        asked = ask_nodes(deployment, nodes, of_assets=False)
    if asked.here is None:
        return asked
    copies = {peer.node: peer.facts["models"] for peer in earlier.machines}
    for peer in asked.machines:
        peer.facts["models"] = copies[peer.node]
    survey = replace(asked, sources=earlier.sources, models=earlier.models)
    _count_bytes(deployment, survey)
    return survey
