"""LiteLLM's configuration, for one endpoint on this machine in front of all running servers."""

import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from sparkbuild import terminal
from sparkbuild.cluster import ssh
from sparkbuild.cluster.connection import results
from sparkbuild.errors import PrerequisiteError
from sparkbuild.launch.discovery import Found, search
from sparkbuild.node import containers
from sparkbuild.node.containers import KEY_VARIABLE, LOOPBACK_FOR_WILDCARD

MASTER_KEY = "LITELLM_MASTER_KEY"
OWN_PORT = 4000
FROM_ENVIRONMENT = "os.environ/"
# LiteLLM would take such a name for a variable, a pattern or a list, and has no way to quote it.
MISREAD = re.compile(rf"^{re.escape(FROM_ENVIRONMENT)}|[*,]")
SECONDS_TO_ANSWER = 10
# What LiteLLM's health check sends, by the first of these routes that the server has.
MODES = {
    "/v1/chat/completions": "chat",
    "/v1/embeddings": "embedding",
    "/v1/rerank": "rerank",
    "/v1/audio/transcriptions": "audio_transcription",
}
ONLY_TAKES_POST = 405


@dataclass(frozen=True)
class Server:
    name: str
    host: str  # Its head, as ssh knows it.
    is_here: bool
    url: str  # As it listens.
    models: dict[str, str]  # What each name stands for: a model's id, or its folder.
    mode: str | None
    has_key: bool


@dataclass(frozen=True)
class Exported:
    document: dict[str, Any]
    notices: list[str]  # What the user must do before LiteLLM can start, and what was left out.


def _ask(found: Found) -> Server | None:
    """None if it does not answer."""
    node, head = found.members[0]
    url = found.details["url"]
    (status, listed), *routes = results(
        node.call(containers.ask, head["id"], url + path, timeout=SECONDS_TO_ANSWER)
        for path in ("/v1/models", *MODES)
    )
    if status != 200 or not isinstance(listed, dict):
        return None
    modes = (
        mode
        for mode, (answer, _) in zip(MODES.values(), routes, strict=True)
        if answer == ONLY_TAKES_POST
    )
    models = {each["id"]: each.get("root") or found.details["model"] for each in listed["data"]}
    has_key = KEY_VARIABLE in found.details["secrets"]
    return Server(found.name, node.host, node.local, url, models, next(modes, None), has_key)


def running_servers(nodes: Sequence[str]) -> list[Server]:
    servers = []
    with search(nodes) as found:
        found.report_failures()
        for deployment in found.deployments:
            _, first = deployment.members[0]
            has_head = first["details"]["rank"] == 0 and first["state"] == "running"
            if server := _ask(deployment) if has_head else None:
                servers.append(server)
            else:
                terminal.notice(f"{deployment.name} does not answer, so it is left out.")
    if not servers:
        remedy = (
            "Start one with 'sparkbuild launch -d'; 'sparkbuild status' says how each is doing."
        )
        raise PrerequisiteError("no server is answering", remedy)
    return servers


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(server: Server, taken_ports: set[int], notices: list[str]) -> str:
    """Where this machine reaches it. A tunnel's port is added to `taken_ports`."""
    url = urlsplit(server.url)
    host, port = url.hostname or "", url.port or 0
    if server.is_here:
        host = LOOPBACK_FOR_WILDCARD.get(host, host)
    elif host in LOOPBACK_FOR_WILDCARD:
        host = ssh.address_of(server.host)
    elif ip_address(host).is_loopback:
        host = "127.0.0.1"
        port = next(each for each in itertools.count(port) if each not in taken_ports)
        taken_ports.add(port)
        tunnel = shlex.join(["ssh", "-N", "-L", f"{port}:{url.netloc}", server.host])
        notices.append(f"{server.name} is on {server.host}'s loopback. Keep this open: {tunnel}")
    return f"{url.scheme}://{_authority(host, port)}/v1"


def _key_variable(server: Server, taken: set[str]) -> str:
    """It is added to `taken`. Two names may differ only in their dots and dashes."""
    stem = re.sub(r"\W", "_", f"SPARKBUILD_KEY_{server.name}").upper()
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    variable = next(each for each in itertools.chain([stem], numbered) if each not in taken)
    taken.add(variable)
    return variable


def _ambiguous_names(servers: Iterable[Server]) -> set[str]:
    """LiteLLM spreads a name's requests over all that have it, which is right only for copies."""
    meanings = defaultdict(set)
    for server in servers:
        for name, model in server.models.items():
            meanings[name].add(model)
    return {name for name, models in meanings.items() if len(models) > 1}


def export(servers: Sequence[Server]) -> Exported:
    notices = [f"Set {MASTER_KEY} to a key of your own, which LiteLLM's clients must send."]
    ambiguous = _ambiguous_names(servers)
    ports = {OWN_PORT, *(urlsplit(each.url).port or 0 for each in servers if each.is_here)}
    variables: set[str] = set()
    entries = []
    for server in servers:
        connection = {"api_base": _address(server, ports, notices)}
        if server.has_key:
            variable = _key_variable(server, variables)
            connection["api_key"] = FROM_ENVIRONMENT + variable
            notices.append(f"Set {variable} to the API key of {server.name} on {server.host}.")
        for name in server.models:
            if MISREAD.search(name):
                notices.append(
                    f"LiteLLM would misread the name {name!r}, so it is left out. "
                    f"Give {server.name} another served-model-name."
                )
                continue
            entry: dict[str, Any] = {
                "model_name": f"{server.name}/{name}" if name in ambiguous else name,
                "litellm_params": {"model": f"hosted_vllm/{name}", **connection},
            }
            if server.mode:
                entry["model_info"] = {"mode": server.mode}
            entries.append(entry)
    # LiteLLM listens on every interface, so with no key of its own it would open every server.
    general = {"master_key": FROM_ENVIRONMENT + MASTER_KEY}
    return Exported({"model_list": entries, "general_settings": general}, notices)
