"""The checks that `launch` and `doctor` share: each node's, the model's and the network's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from packaging.version import InvalidVersion, Version

from sparkbuild.cluster import topology
from sparkbuild.cluster.connection import NodeLostError
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import PrerequisiteError, SparkbuildError
from sparkbuild.inside import layout
from sparkbuild.node import containers
from sparkbuild.serving import node_checks
from sparkbuild.serving.deployment import Deployment
from sparkbuild.serving.node_checks import Verdict
from sparkbuild.serving.survey import Survey, image_source
from sparkbuild.terminal import size


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    result: Literal["ok", "note", "failed"]
    found: str
    fix: str = ""


def _assets(deployment: Deployment, survey: Survey) -> Iterator[Verdict]:
    for index, source in survey.sources.items():
        name = deployment.assets[index].source
        if isinstance(source, SparkbuildError):
            yield "model", "failed", str(source), source.remedy
        elif isinstance(source, Peer):
            commit = source.facts["models"][index]["commit"]
            yield (
                "model",
                "ok",
                f"{name}{f' at {commit[:12]}' * bool(commit)} is on {source.host}",
                "",
            )
        else:
            token = "with your token" if source.token else "and needs no token"
            yield (
                "model",
                "note",
                f"{name} will be downloaded ({size(source.missing_bytes)}), {token}",
                "",
            )


def _transformers(deployment: Deployment, survey: Survey) -> Iterator[Verdict]:
    """A config saved by a newer Transformers is a fault only if the image lacks its model type."""
    holder, config = image_source(survey), survey.models[0].config if survey.models else {}
    kind, wanted = config.get("model_type"), str(config.get("transformers_version"))
    locked = {
        wheel.name: wheel.version for wheel in deployment.recipe.locked[1].wheels["arm64"]
    }.get("transformers")
    if deployment.foreign_image or not (holder and kind and locked) or "auto_map" in config:
        return
    with suppress(InvalidVersion):
        if Version(wanted) > Version(locked):
            folders = ("transformers/models/auto", "vllm/transformers_utils")
            paths = [str(layout.SITE / folder) for folder in folders]
            if not holder.node.call(
                containers.image_mentions, deployment.image, str(kind), paths
            ).result():
                found = (
                    f"the model type {kind} needs Transformers {wanted}, and the image has {locked}"
                )
                fix = (
                    f"Add 'transformers: {Version(wanted).base_version}' under build.packages, "
                    "and run 'sparkbuild lock'."
                )
                yield "transformers", "failed", found, fix


def links(deployment: Deployment, survey: Survey) -> dict[str, topology.Link]:
    if deployment.size == 1:
        return {peer.host: topology.LOOPBACK for peer in survey.peers}
    options, interfaces = (
        deployment.options,
        {peer.host: peer.facts["interfaces"] for peer in survey.peers},
    )
    return topology.plan_links(
        interfaces, options.eth_if, options.ib_if.split(",") if options.ib_if else []
    )


def _network(deployment: Deployment, survey: Survey) -> Iterator[Finding]:
    engines: dict[str, str] = {}
    for peer in survey.peers:
        if (first := engines.setdefault(peer.facts["machine"], peer.host)) != peer.host:
            yield Finding(
                peer.host,
                "network",
                "failed",
                f"it is the same machine as {first}",
                "Name it once.",
            )
            return
    try:
        for host, link in links(deployment, survey).items():
            found = f"{link.address} on {link.interface}"
            if link.rdma:
                mesh = ", in a mesh" * link.mesh
                yield Finding(
                    host, "network", "ok", f"{found}; RoCE on {', '.join(link.rdma)}{mesh}"
                )
            else:
                fix = "Check the QSFP cables, and that those ports have addresses."
                yield Finding(
                    host,
                    "network",
                    "note",
                    f"{found}; no RoCE links all nodes, so NCCL will use slow sockets",
                    fix,
                )
    except PrerequisiteError as error:
        yield Finding("all", "network", "failed", str(error), error.remedy)


def _findings(deployment: Deployment, survey: Survey, cuda: str | None) -> Iterator[Finding]:
    for host, error in survey.failures.items():
        check = "ssh" if isinstance(error, NodeLostError) else "engine"
        yield Finding(host, check, "failed", str(error).removeprefix(f"{host}: "), error.remedy)
    for peer in survey.peers:
        verdicts = node_checks.examine(deployment, peer, survey, cuda)
        yield from (Finding(peer.host, *verdict) for verdict in verdicts)
    if survey.here and survey.here not in survey.peers:
        downloads = any(
            not isinstance(source, Peer | SparkbuildError) for source in survey.sources.values()
        )
        yield from (
            Finding(survey.here.host, *v)
            for v in node_checks.disk_space(deployment, survey.here, survey)
            if downloads
        )
    for verdict in (*_assets(deployment, survey), *_transformers(deployment, survey)):
        yield Finding("all", *verdict)
    if len(survey.peers) == deployment.size > 1:
        yield from _network(deployment, survey)


def examine(deployment: Deployment, survey: Survey, cuda: str | None) -> list[Finding]:
    """`cuda` is the newest CUDA release that the image's code needs of a driver."""
    return [
        Finding(each.host, each.check, "note", f"ignored: {each.found}")
        if each.result == "failed" and each.check in deployment.options.ignore
        else each
        for each in _findings(deployment, survey, cuda)
    ]
