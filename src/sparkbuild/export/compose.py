"""A Compose file for a solo server. It is the launch's own `docker run`, in other words."""

import re
import secrets
import shlex
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkbuild.cluster import topology
from sparkbuild.cluster.connection import connected
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import PrerequisiteError, UsageError
from sparkbuild.launch import assets, modules, node_checks, startup
from sparkbuild.launch.arguments import as_map
from sparkbuild.launch.container import plan_run
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.environment import RUNTIME
from sparkbuild.launch.rehearsal import before_launch
from sparkbuild.launch.survey import ask_nodes
from sparkbuild.node import containers, folders
from sparkbuild.recipe.serve_rules import is_secret

# The options of `docker run`, by the key that Compose has for each.
SINGLE = {
    "--name": "container_name",
    "--pull": "pull_policy",
    "--restart": "restart",
    "--network": "network_mode",
    "--user": "user",
    "--shm-size": "shm_size",
}
REPEATED = {
    "--device": "devices",
    "--cap-add": "cap_add",
    "--group-add": "group_add",
    "--security-opt": "security_opt",
    "--entrypoint": "entrypoint",
    "-v": "volumes",
}
SECONDS_BETWEEN_CHECKS = 10
# In vLLM's JSON settings, these are words of a vocabulary and no secrets.
MODELS_TOKEN = re.compile(r"(?i)(?!(.*_)?(hf|api|auth|access|session)_token$).+_token")
# Stands where Compose must fill in a variable, until the user's own dollars have been doubled.
MARK = secrets.token_hex(8)


@dataclass(frozen=True)
class Exported:
    document: dict[str, Any]
    variables: list[str]  # The secrets, which Compose takes from its environment.


def _variable(name: str) -> str:
    return f"<{MARK} {name}>"


def _interpolable(value: Any) -> Any:
    """Compose reads $ as the start of a variable, in every value and in no key."""
    if isinstance(value, dict):
        return {key: _interpolable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_interpolable(each) for each in value]
    if not isinstance(value, str):
        return value
    return re.sub(rf"<{MARK} (\w+)>", r"${\1:?set it, or put it in .env}", value.replace("$", "$$"))


def _without_secrets(path: str, value: Any) -> Any:
    """A setting, with a variable in place of each secret, such as a connector's password."""
    if fields := as_map(value):
        cleaned = {key: _without_secrets(f"{path}.{key}", each) for key, each in fields.items()}
        return value if cleaned == fields else cleaned
    if isinstance(value, list):
        return [_without_secrets(f"{path}.{index}", each) for index, each in enumerate(value)]
    name = path.rpartition(".")[2].replace("-", "_")
    if isinstance(value, str) and is_secret(name, value) and not MODELS_TOKEN.fullmatch(name):
        return _variable(re.sub(r"\W+", "_", path, flags=re.ASCII).upper())
    return value


def _pairs(assignments: Sequence[str]) -> dict[str, str]:
    """A name alone is a secret, whose value `docker` takes from its own environment."""
    pairs = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        pairs[name] = value if equals else _variable(name)
    return pairs


def service_of(argv: Sequence[str]) -> dict[str, Any]:
    rest = deque(argv[2:])
    options = defaultdict(list)
    while rest[0].startswith("-"):
        option = rest.popleft()
        if option != "--detach":
            options[option].append(rest.popleft())

    service: dict[str, Any] = {"image": rest.popleft()}
    for option, values in options.items():
        if option in SINGLE:
            service[SINGLE[option]] = values[-1]
        elif option in REPEATED:
            service[REPEATED[option]] = values
        elif option == "-e":
            service["environment"] = _pairs(values)
        elif option == "--label":
            service["labels"] = _pairs(values)
        elif option == "--ulimit":
            service["ulimits"] = {name: int(limit) for name, limit in _pairs(values).items()}
        elif option == "--oom-score-adj":
            service["oom_score_adj"] = int(values[-1])
        elif option == "--log-driver":
            service.setdefault("logging", {})["driver"] = values[-1]
        elif option == "--log-opt":
            service.setdefault("logging", {})["options"] = _pairs(values)
        elif option == "--gpus":
            # Only since Compose 2.30 is there a shorter way to say it.
            gpus = {"count": values[-1], "capabilities": ["gpu"]}
            service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
        else:
            raise ValueError(f"the export to Compose does not know Docker's {option}")
    service["command"] = list(rest)
    return service


def _health_check(deployment: Deployment) -> dict[str, Any]:
    """So that `up --wait`, and a service that depends on this one, wait for the model."""
    return {
        "test": ["CMD", "python3", "-I", "-S", f"{RUNTIME}/is_healthy.py", deployment.url],
        "interval": f"{SECONDS_BETWEEN_CHECKS}s",
        "start_period": f"{deployment.policy.ready_timeout}s",
    }


def _named_volumes(mounts: Sequence[str]) -> dict[str, Mapping[str, str]]:
    """With their names given, or Compose would put the project's before them."""
    sources = [mount.partition(":")[0] for mount in mounts]
    return {source: {"name": source} for source in sources if not source.startswith("/")}


def hiding_secrets(deployment: Deployment) -> Deployment:
    settings = {flag: _without_secrets(flag, value) for flag, value in deployment.settings.items()}
    return replace(deployment, settings=settings)


def document_of(deployment: Deployment, argv: Sequence[str]) -> Exported:
    service = service_of(argv)
    service["healthcheck"] = _health_check(deployment)
    project = f"sparkbuild-{deployment.name}".lower().replace(".", "-")
    document = {"name": project, "services": {deployment.name: service}}
    if volumes := _named_volumes(service["volumes"]):
        document["volumes"] = volumes
    variables = sorted(set(re.findall(rf"<{MARK} (\w+)>", str(document))))
    return Exported(_interpolable(document), variables)


def _refuse_what_is_lacking(deployment: Deployment, peer: Peer) -> None:
    """Compose neither builds nor downloads, and the file names both by their content."""
    lacking = [] if peer.facts["image"] else [f"the image {deployment.image}"]
    for asset, copy in zip(deployment.assets, peer.facts["models"], strict=True):
        if copy["damaged"]:
            raise assets.not_whole(asset, copy)
        if not copy["complete"]:
            lacking.append(asset.source)
    if lacking:
        recipe = shlex.quote(deployment.recipe.given)
        raise PrerequisiteError(
            f"{peer.host} does not have {' or '.join(lacking)} yet",
            f"Run 'sparkbuild launch -r {recipe}' once, with the same options.",
        )
    if missing := peer.facts["missing_paths"]:
        remedy = "Make it, or leave out its mount."
        raise PrerequisiteError(f"{peer.host} has no {', '.join(missing)} to mount", remedy)


def _sized(deployment: Deployment, peer: Peer) -> Deployment:
    copies = zip(deployment.assets, peer.facts["models"], strict=True)
    models = [assets.model_of(copy) for asset, copy in copies if "weights" in asset.needs]
    return deployment.sized_for(models, node_checks.machine_of(peer))


def export(deployment: Deployment) -> Exported:
    """This also puts what the file mounts in place, on the node that is to run it."""
    if deployment.placement.size > 1:
        raise UsageError(
            f"{deployment.recipe.name} needs {deployment.placement.size} nodes, "
            "and a Compose file is for one",
            "Pass --solo, or use 'sparkbuild launch' for a cluster.",
        )
    deployment = before_launch.as_remembered(deployment)
    with connected(deployment.hosts) as nodes:
        survey = ask_nodes(deployment, nodes)
        for failure in survey.failures.values():
            raise failure
        [peer] = survey.peers
        _refuse_what_is_lacking(deployment, peer)
        modules.provide(deployment, [peer], await_image=lambda _: None)  # It has the image.
        deployment = hiding_secrets(_sized(deployment, peer))
        site = startup.site_of(deployment, peer, topology.LOOPBACK)
        # The same at each export, or Compose would take the file for changed and restart it.
        launch = f"compose-{peer.node.call(folders.host_name).result()}"
        has_token = bool(assets.hub_token(deployment.secrets))
        run = plan_run(deployment, [site], 0, has_token, launch)
        peer.node.call(containers.make_mounted, run.folders, run.files).result()
    return document_of(deployment, run.argv)
