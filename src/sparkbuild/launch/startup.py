"""Starting a deployment's containers, on nodes that are prepared."""

import os
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from sparkbuild import paths
from sparkbuild.cluster.connection import results
from sparkbuild.cluster.topology import Link
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import SparkbuildError
from sparkbuild.launch import kept_logs, memory, network_checks, node_checks, self_test
from sparkbuild.launch.assets import hub_token
from sparkbuild.launch.container import plan_run, secret_names
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.server import Member, Server
from sparkbuild.launch.site import Site
from sparkbuild.launch.survey import Survey
from sparkbuild.node import containers, models


def key_file(name: str) -> Path:
    return paths.state() / "keys" / name


def _api_key(deployment: Deployment) -> str:
    """Made once for each name, so that clients outlive a relaunch."""
    file = key_file(deployment.name)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (file.exists() and file.read_text().strip()):
        with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.write(f"{secrets.token_urlsafe(32)}\n")
    return file.read_text().strip()


def _remove_earlier_containers(name: str, peers: list[Peer]) -> None:
    """The checks have found that none of this name is running."""
    earlier = []
    for peer in peers:
        for container in peer.facts["containers"]:
            if container["deployment"] == name:
                earlier.append((peer.node, container))
    if earlier:
        kept_logs.keep_and_remove(earlier)


def _drop_page_caches(deployment: Deployment, peers: list[Peer]) -> None:
    """On the nodes where less is free than the server will take."""
    utilization = float(deployment.settings["gpu-memory-utilization"])
    local_paths = [asset.source for asset in deployment.assets if asset.is_local]
    dropping = []
    for peer in peers:
        needed = utilization * peer.facts["memory"]["total"] + memory.PROCESSES
        if peer.facts["memory"]["free"] < needed:
            own = local_paths if peer.node.local else []
            dropping.append(peer.node.call(models.drop_page_cache, own))
    results(dropping)


def site_of(deployment: Deployment, peer: Peer, link: Link) -> Site:
    facts = peer.facts
    copies = facts["models"]
    assert facts["image"]
    views = {}
    for index, asset in enumerate(deployment.assets):
        if not asset.is_local:
            wanted = asset.wanted(peer.node.local, hashed=False, commit=copies[index]["commit"])
            views[index] = peer.node.call(models.make_visible, wanted).result()
    return Site(
        host=peer.host,
        local=peer.node.local,
        account=facts["account"],
        link=link,
        copies=copies,
        views=views,
        content=facts["image"]["content"],
        raises_limits=facts["engine"]["raises_limits"],
    )


def _start(
    deployment: Deployment, peers: list[Peer], sites: list[Site], launch: str
) -> list[Member]:
    token = hub_token(deployment.secrets)
    values = {"HF_TOKEN": token or ""} | deployment.secrets
    if deployment.has_key and "VLLM_API_KEY" not in values:
        values["VLLM_API_KEY"] = _api_key(deployment)
    starting = []
    for rank, peer in enumerate(peers):
        run = plan_run(deployment, sites, rank, bool(token), launch)
        own = {name: values[name] for name in secret_names(deployment, rank, bool(token))}
        starting.append(peer.node.call(containers.start, run.argv, own, run.folders, run.files))
    return [
        Member(peer.node, container, site.link.address)
        for peer, site, container in zip(peers, sites, results(starting), strict=True)
    ]


@contextmanager
def started(deployment: Deployment, survey: Survey) -> Iterator[Server]:
    launch = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
    # All nodes get one fraction, and vLLM sizes its cache by the node that has the least room.
    smallest = min(map(node_checks.machine_of, survey.peers), key=lambda machine: machine.total)
    deployment = deployment.sized_for(survey.models, smallest)
    links = network_checks.links(deployment.placement, survey)
    with ThreadPoolExecutor(len(survey.peers)) as pool:
        sites = list(
            pool.map(lambda peer: site_of(deployment, peer, links[peer.host]), survey.peers)
        )
    _remove_earlier_containers(deployment.name, survey.peers)
    _drop_page_caches(deployment, survey.peers)

    outcomes = self_test.run(deployment, survey.peers, sites)
    deployment = self_test.with_one_verdict(deployment, outcomes)
    self_tests = self_test.by_host(outcomes)

    members = _start(deployment, survey.peers, sites, launch)
    server = Server(deployment, members, kept_logs.folder_for(deployment.name, launch), self_tests)
    for rank, member in enumerate(members):
        server.follow(member, kept_logs.writer(server.logs, rank, member.node.host))
    try:
        yield server
    except SparkbuildError as error:
        kept = f"The logs are kept: sparkbuild logs {deployment.name}"
        error.remedy = f"{error.remedy}\n{kept}".strip()
        raise
