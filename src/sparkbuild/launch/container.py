"""Each node's `docker run`, as a list. A dry run and a real one both come from here."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from sparkbuild import paths
from sparkbuild.cluster.topology import LOOPBACK
from sparkbuild.errors import UsageError
from sparkbuild.formats import layout
from sparkbuild.image import own_code
from sparkbuild.image.plan import fingerprint, kernel_cache_name
from sparkbuild.image.self_test import provide_arguments
from sparkbuild.launch import environment, load_peak, mounts
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.environment import HOME, NOT_FOR_WORKERS, RUNTIME, VLLM_CONFIG
from sparkbuild.launch.memory import GIB, WATCHDOG_FLOOR
from sparkbuild.launch.mounts import volume
from sparkbuild.launch.server_command import server_command
from sparkbuild.launch.site import Site, hosts_by_address
from sparkbuild.node.folders import MODULES, Account
from sparkbuild.node.labels import DETAILS_LABEL, LABEL, Details
from sparkbuild.node.runtime import sparkbuild_plugin

GATE = layout.SITE / "vllm/sparkbuild_gate.py"
LONGEST_ARGUMENT = 100_000  # Characters. Linux starts no program with one over 128 KiB.
LIMITS = ("--ulimit", "memlock=-1", "--ulimit", "nofile=1048576")
# RUNTIME is on the server's PYTHONPATH, so with these vLLM takes our plugin for installed.
PLUGIN_METADATA = {
    "sparkbuild_plugin-1.dist-info/METADATA": (
        "Metadata-Version: 2.1\nName: sparkbuild-plugin\nVersion: 1\n"
    ),
    "sparkbuild_plugin-1.dist-info/entry_points.txt": (
        f"[vllm.general_plugins]\n{sparkbuild_plugin.NAME} = sparkbuild_plugin:register\n"
    ),
}


@dataclass(frozen=True)
class Run:
    argv: list[str]
    folders: list[str]  # To be made first.
    files: dict[str, str]  # Likewise.


@cache
def _runtime_files() -> dict[str, str]:
    own = {file.name: file for file in paths.PACKAGE.glob("node/runtime/[!_]*.*")}
    inside = {f"sparkbuild/{name}": paths.PACKAGE / name for name in own_code.files_for("prebuild")}
    return {name: file.read_text() for name, file in (own | inside).items()}


def _runtime_folder(account: Account, files: Mapping[str, str]) -> str:
    """Named by its content, so that a running server's files never change."""
    content = fingerprint({name: text.encode() for name, text in files.items()})
    return f"{account['state']}/runtime/{content[:16]}"


def as_its_user(
    account: Account, more_files: Mapping[str, str] = frozendict()
) -> tuple[list[str], dict[str, str]]:
    """The options that bring our runtime and a passwd entry, and the files that they mount."""
    passwd = f"sparkbuild:x:{account['user']}::{HOME}:/bin/bash\nroot:x:0:0::/root:/bin/bash\n"
    files = {**_runtime_files(), **more_files, "passwd": passwd}
    runtime = _runtime_folder(account, files)
    options = ["--user", account["user"]]
    for group in account["groups"]:  # A team's models may be readable only through one of these.
        options += ["--group-add", str(group)]
    options += ["--security-opt", "no-new-privileges", "--oom-score-adj", "1000"]
    options += volume(runtime, RUNTIME, ":ro")
    options += volume(f"{runtime}/passwd", "/etc/passwd", ":ro")
    return options, {f"{runtime}/{name}": text for name, text in files.items()}


def offline_job() -> list[str]:
    argv = ["docker", "run", "--detach", "--pull", "never"]
    argv += ["--network", "none", "--log-driver", "json-file"]
    return argv


def supervised(image: str) -> list[str]:
    floor = f"{WATCHDOG_FLOOR / GIB:g}"
    return ["--entrypoint", "python3", image, f"{RUNTIME}/supervise.py", "--floor-gib", floor]


def module_store(deployment: Deployment) -> str:
    """Among a node's cached files. It is not in the server's home, which the server can write."""
    return f"{MODULES}/{kernel_cache_name(deployment.image)}/ready"


def plan_compile(deployment: Deployment, account: Account) -> Run:
    options, files = as_its_user(account)
    store = PurePosixPath(account["cache"], "files", module_store(deployment))
    argv = offline_job() + options
    argv += ["-e", "SPARKBUILD_BIND_ADDRESS=127.0.0.1"]
    argv += volume(str(store.parent), "/own")
    argv += volume(str(store.parents[1]), "/others", ":ro")  # Every image's modules.
    argv += supervised(deployment.image)
    argv += ["--", "python3", *provide_arguments(deployment.modules)]
    return Run(argv, [str(store)], files)


def _home(deployment: Deployment, site: Site) -> str:
    """The server's, with its compiled kernels and the self-test's verdict."""
    identity = deployment.image
    if deployment.foreign_image:  # Our own tags name their content; anyone else's can move.
        identity += f"-{site.content[:12]}"
    return f"{site.account['cache']}/kernels/{kernel_cache_name(identity)}{deployment.cache}"


def assignments(variables: Mapping[str, str]) -> list[str]:
    options = []
    for name, text in variables.items():
        options += ["-e", f"{name}={text}"]
    return options


def _module_mount(deployment: Deployment, account: Account) -> list[str]:
    if not deployment.modules:
        return []
    store = f"{account['cache']}/files/{module_store(deployment)}"
    return volume(store, str(layout.PREBUILT), ":ro")


def plan_self_test(deployment: Deployment, site: Site, subject: str) -> Run:
    """With the server's variables and mounts, so that the verdict is where the server looks."""
    options, files = as_its_user(site.account)
    home = _home(deployment, site)
    argv = offline_job()
    argv += ["--gpus", "all", *options]
    argv += volume(home, HOME)
    argv += _module_mount(deployment, site.account)
    argv += mounts.users_own(deployment, site)
    argv += assignments(environment.variables(deployment, LOOPBACK, rank=0))
    argv += supervised(deployment.image)
    argv += ["--", "python3", "-P", str(GATE), "--remembered", subject]
    return Run(argv, [home], files)


def ray_files(home: str) -> dict[str, str]:
    """Unless told otherwise, vLLM gives its Ray workers the head's variables, ports and key too."""
    return {f"{home}/{VLLM_CONFIG}/ray_non_carry_over_env_vars.json": json.dumps(NOT_FOR_WORKERS)}


def secret_names(deployment: Deployment, rank: int, has_token: bool) -> list[str]:
    names = set(deployment.secrets)
    if has_token and deployment.online:
        names.add("HF_TOKEN")
    if rank > 0:  # Workers serve no API.
        names.discard("VLLM_API_KEY")
    elif deployment.has_key:
        names.add("VLLM_API_KEY")
    return sorted(names)


def _server_files(deployment: Deployment) -> dict[str, str]:
    """What a server has in RUNTIME besides our code."""
    files = {} if load_peak.asks_for_mapping(deployment.settings) else dict(PLUGIN_METADATA)
    if bundle := environment.ca_bundle(deployment):
        files[PurePosixPath(environment.CA_BUNDLE).name] = bundle
    return files


def _details(
    deployment: Deployment, sites: Sequence[Site], rank: int, secrets: list[str], launch: str
) -> Details:
    """For the container's label, from which `status`, `logs` and `stop` learn all they know."""
    return {
        "launch": launch,
        "recipe": deployment.recipe.name,
        "model": deployment.assets[0].argument,
        "assets": [asset.argument for asset in deployment.assets],
        "url": deployment.url,
        "nodes": [each.host for each in sites],
        "rank": rank,
        "ports": deployment.ports(rank),
        "utilization": float(deployment.settings["gpu-memory-utilization"]),
        "secrets": secrets,
        "hosts": hosts_by_address(sites),
        "chunk": deployment.chunk,
    }


def plan_run(
    deployment: Deployment, sites: Sequence[Site], rank: int, has_token: bool, launch: str
) -> Run:
    site = sites[rank]
    account = site.account
    secrets = secret_names(deployment, rank, has_token)
    user_options, files = as_its_user(account, _server_files(deployment))
    home = _home(deployment, site)
    details = _details(deployment, sites, rank, secrets, launch)

    argv = ["docker", "run", "--detach", "--name", f"sparkbuild-{deployment.name}"]
    argv += ["--pull", "never", "--label", f"{LABEL}={deployment.name}"]
    argv += ["--label", f"{DETAILS_LABEL}={json.dumps(details)}"]
    if deployment.policy.restart:
        argv += ["--restart", "unless-stopped"]
    argv += ["--gpus", "all", "--network", "host"]
    if site.link.rdma:
        argv += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK"]
    argv += user_options
    # Not --ipc=host: logind removes a user's semaphores there when they log out.
    argv += ["--shm-size", "32g"]
    if site.raises_limits:
        argv += LIMITS
    argv += ["--log-driver", "json-file", "--log-opt", "max-size=200m", "--log-opt", "max-file=3"]
    argv += volume(home, HOME)
    argv += _module_mount(deployment, account)
    argv += mounts.models(deployment, site)
    argv += mounts.users_own(deployment, site)
    argv += assignments(environment.variables(deployment, site.link, rank))
    for name in secrets:  # The node's docker takes the values from its own environment.
        argv += ["-e", name]

    argv += supervised(deployment.image)
    if deployment.policy.restart:
        argv.append("--hold")
    if deployment.online and "HF_HUB_OFFLINE" not in deployment.env:
        argv.append("--try-hub")
    argv += ["--", *server_command(deployment, sites, rank)]
    if any("\0" in word or len(word) > LONGEST_ARGUMENT for word in argv):
        remedy = "Put long text in a file, and name it as ./FILE."
        message = f"a value has a null character, or over {LONGEST_ARGUMENT:,} characters"
        raise UsageError(message, remedy)

    files |= mounts.ref_files(site)
    if deployment.placement.ray:
        files |= ray_files(home)
    return Run(argv, [home, account["hub"]], files)
