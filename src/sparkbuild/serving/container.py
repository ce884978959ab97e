"""Each node's `docker run`, as a list. A dry run and a real one both come from here."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

from sparkbuild import paths
from sparkbuild.cluster.topology import Link
from sparkbuild.errors import UsageError
from sparkbuild.image.plan import fingerprint, kernel_cache_name
from sparkbuild.inside import layout
from sparkbuild.node.folders import MODULES, Account
from sparkbuild.node.labels import DETAILS_LABEL, LABEL, Details
from sparkbuild.node.models import Copy
from sparkbuild.serving import arguments
from sparkbuild.serving.deciding import IN_GIB
from sparkbuild.serving.deployment import Deployment
from sparkbuild.serving.memory import GIB, WATCHDOG_FLOOR

HOME = "/home/sparkbuild"
HUB = "/huggingface/hub"
RUNTIME = "/sparkbuild"
GUARD = "sparkbuild_guard.RequireKey"
EXACTLY = "="  # Or NCCL takes a name as a prefix, and eth1 would match eth10.
MESH = {"NCCL_NET_PLUGIN": "none", "NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_MERGE_NICS": "0"}
LIMITS = ("--ulimit", "memlock=-1", "--ulimit", "nofile=1048576")
COMPILING = ("__init__", "jobs", "layout", "module_specs", "prebuild")
VLLM_CONFIG = ".config/vllm"
RAY = {
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DEDUP_LOGS": "0",
    "VLLM_CONFIG_ROOT": f"{HOME}/{VLLM_CONFIG}",
}
NOT_FOR_WORKERS = (
    *("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "GLOO_SOCKET_IFNAME", "VLLM_HOST_IP", "VLLM_API_KEY"),
    *("SPARKBUILD_BIND_ADDRESS", "SPARKBUILD_API_PORT"),
)


@dataclass(frozen=True)
class Site:
    """What only a node can say of itself."""

    host: str
    local: bool
    account: Account
    link: Link
    copies: Sequence[Copy] = ()  # Of the deployment's assets.
    content: str = "<content>"  # Of the image.
    raises_limits: bool = True


@dataclass(frozen=True)
class Run:
    argv: list[str]
    folders: list[str]  # To be made first.
    files: dict[str, str]  # Likewise.


@cache
def _runtime_files() -> dict[str, bytes]:
    files = paths.PACKAGE.glob("node/runtime/[!_]*.*")
    inside = (f"inside/{name}.py" for name in COMPILING)
    return {file.name: file.read_bytes() for file in files} | {
        name: (paths.PACKAGE / name).read_bytes() for name in inside
    }


def _as_its_user(account: Account) -> tuple[list[str], dict[str, str]]:
    """The options that bring our runtime and a passwd entry, and the files that they mount."""
    passwd = f"sparkbuild:x:{account['user']}::{HOME}:/bin/bash\nroot:x:0:0::/root:/bin/bash\n"
    files = {**_runtime_files(), "passwd": passwd.encode()}
    runtime = f"{account['state']}/runtime/{fingerprint(files)[:16]}"
    options = [
        *("--user", account["user"], "--security-opt", "no-new-privileges"),
        *("--oom-score-adj", "1000", *_volume(runtime, RUNTIME, ":ro")),
        *_volume(f"{runtime}/passwd", "/etc/passwd", ":ro"),
    ]
    return options, {f"{runtime}/{name}": content.decode() for name, content in files.items()}


def _supervised(image: str) -> list[str]:
    floor = f"{WATCHDOG_FLOOR / GIB:g}"
    return ["--entrypoint", "python3", image, f"{RUNTIME}/supervise.py", "--floor-gib", floor]


def module_store(deployment: Deployment) -> str:
    """Among a node's cached files. It is not in the server's home, which the server can write."""
    return f"{MODULES}/{kernel_cache_name(deployment.image)}/ready"


def plan_compile(deployment: Deployment, account: Account) -> Run:
    options, files = _as_its_user(account)
    store = PurePosixPath(account["cache"], "files", module_store(deployment))
    capability = layout.capabilities(deployment.recipe.settings.build.arch)[0]
    argv = [
        *("docker", "run", "--detach", "--pull", "never", "--network", "none", *options),
        *("--log-driver", "json-file", "-e", "SPARKBUILD_BIND_ADDRESS=127.0.0.1"),
        *(*_volume(str(store.parent), "/own"), *_volume(str(store.parents[1]), "/others", ":ro")),
        *(*_supervised(deployment.image), "--", "python3", "-m", "inside.prebuild", "provide"),
        *("/own/work", "/own/ready", "/others", str(capability), *deployment.modules),
    ]
    return Run(argv, [str(store)], files)


def _volume(source: str, target: str, mode: str = "") -> list[str]:
    if ":" in source + target:
        raise UsageError(f"Docker cannot mount {source}", "Rename it to have no colon.")
    return ["-v", f"{source}:{target}{mode}"]


def _asset_mounts(deployment: Deployment, site: Site) -> Iterator[str]:
    for index, asset in enumerate(deployment.assets):
        if not asset.is_local:
            continue
        copy = f"{site.account['cache']}/files/{asset.copy_name}"
        source = (
            asset.source if site.local else copy + f"/{Path(asset.source).name}" * asset.is_file
        )
        files = (
            site.copies[index]["files"] if site.local and site.copies and not asset.is_file else {}
        )
        # A link out of the folder, as in a Hugging Face snapshot, would dangle in the container.
        if any(
            file["source"] != f"{os.path.realpath(source)}/{name}" for name, file in files.items()
        ):
            for name, file in files.items():
                yield from _volume(file["source"], f"{asset.argument}/{name}", ":ro")
        else:
            yield from _volume(source, asset.argument, ":ro")


def _environment(deployment: Deployment, site: Site, rank: int) -> dict[str, str]:
    link, clustered = site.link, deployment.size > 1
    defaults = {
        "HF_HUB_OFFLINE": str(int(not deployment.online)),
        "MAX_JOBS": "2",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(deployment.options.ready_timeout),
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONNOUSERSITE": "1",
        # Named even where it is the default, because another image may have moved it.
        "VLLM_CACHE_ROOT": f"{HOME}/.cache/vllm",
        "FLASHINFER_WORKSPACE_BASE": HOME,
        "TRITON_CACHE_DIR": f"{HOME}/.cache/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{HOME}/.cache/inductor",
        "CUTE_DSL_CACHE_DIR": f"{HOME}/.cache/cute-dsl",
    }
    if clustered:
        # At this level NCCL says which transport it chose.
        defaults |= {"NCCL_DEBUG": "INFO"}
        defaults |= (
            {"NCCL_IB_HCA": EXACTLY + ",".join(link.rdma)}
            if link.rdma
            else {"NCCL_IB_DISABLE": "1"}
        )
        defaults |= (MESH if link.mesh else {}) | (RAY if deployment.ray else {})
    ours = {
        "HOME": HOME,
        "HF_HOME": f"{HOME}/.cache/huggingface",
        "HF_HUB_CACHE": HUB,
        "VLLM_HOST_IP": link.address,
        "NCCL_SOCKET_IFNAME": EXACTLY + link.interface,
        "GLOO_SOCKET_IFNAME": link.interface,
        "SPARKBUILD_BIND_ADDRESS": link.address,
        **({} if rank else {"SPARKBUILD_API_PORT": str(deployment.port)}),
    }
    return defaults | deployment.env | ours


def ray_files(home: str) -> dict[str, str]:
    """Unless told otherwise, vLLM gives its Ray workers the head's variables, ports and key too."""
    return {f"{home}/{VLLM_CONFIG}/ray_non_carry_over_env_vars.json": json.dumps(NOT_FOR_WORKERS)}


def secret_names(deployment: Deployment, rank: int, has_token: bool) -> list[str]:
    names = {*deployment.secrets, *(["HF_TOKEN"] if has_token and deployment.online else [])}
    # Workers serve no API.
    return sorted(
        names - {"VLLM_API_KEY"} | ({"VLLM_API_KEY"} if deployment.has_key and not rank else set())
    )


def server_command(deployment: Deployment, sites: Sequence[Site], rank: int) -> list[str]:
    settings, model, head = dict(deployment.settings), deployment.assets[0], sites[0].link.address
    # vLLM would look for this commit in those other repositories too.
    elsewhere = "hf-config-path" in settings
    if deployment.online and not (model.is_local or elsewhere):
        if "tokenizer" in settings:
            settings.setdefault("tokenizer-revision", "main")
        # Or vLLM would follow the branch to weights that we have neither planned for nor copied.
        copies = sites[rank].copies
        settings["revision"] = copies[0]["commit"] if copies else model.revision
    if rank == 0:
        settings |= {"host": deployment.address, "port": deployment.port}
    if deployment.ray:
        settings["distributed-executor-backend"] = "ray"
        if int(settings.get("data-parallel-size", 1)) > 1:
            settings |= {"data-parallel-backend": "ray", "data-parallel-size-local": 1}
    elif deployment.size > 1:
        settings |= {"nnodes": deployment.size, "node-rank": rank, "master-addr": head}
        settings |= {"master-port": deployment.master_port, "headless": bool(rank)}
    if IN_GIB in settings:
        del settings["gpu-memory-utilization"]
    if rank:
        settings.pop("api-server-count", None)  # vLLM refuses it beside --headless.
    guard = ["--middleware", GUARD] if deployment.has_key and rank == 0 else []
    command = [
        "vllm",
        "serve",
        model.argument,
        *arguments.words(settings, deployment.interface),
        *guard,
    ]
    if not deployment.ray:
        return command
    join = [f"{head}:{deployment.master_port}", str(rank), str(deployment.size)]
    return ["python3", f"{RUNTIME}/join_ray.py", *join, *([] if rank else command)]


def plan_run(
    deployment: Deployment, sites: Sequence[Site], rank: int, has_token: bool, launch: str
) -> Run:
    site, options = sites[rank], deployment.options
    account, secrets = site.account, secret_names(deployment, rank, has_token)
    as_its_user, files = _as_its_user(account)
    store = f"{account['cache']}/files/{module_store(deployment)}"
    # Our own tags name their content; anyone else's can move.
    identity = deployment.image + (f"-{site.content[:12]}" if deployment.foreign_image else "")
    home = f"{account['cache']}/kernels/{kernel_cache_name(identity)}{deployment.cache}"
    details: Details = {
        "launch": launch,
        "recipe": deployment.recipe.name,
        "model": deployment.assets[0].argument,
        "url": deployment.url,
        "nodes": [each.host for each in sites],
        "rank": rank,
        "ports": deployment.ports(rank),
        "utilization": float(deployment.settings["gpu-memory-utilization"]),
        "secrets": secrets,
    }
    mounts = [re.sub(r"^~(?=[/:])", lambda _: account["home"], m) for m in deployment.mounts]
    variables = [f"{name}={text}" for name, text in _environment(deployment, site, rank).items()]
    rdma = ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK"] if site.link.rdma else []
    argv = [
        *(
            "docker",
            "run",
            "--detach",
            "--name",
            f"sparkbuild-{deployment.name}",
            "--pull",
            "never",
        ),
        *(
            "--label",
            f"{LABEL}={deployment.name}",
            "--label",
            f"{DETAILS_LABEL}={json.dumps(details)}",
        ),
        *(["--restart", "unless-stopped"] if options.restart else []),
        *("--gpus", "all", "--network", "host", *rdma, *as_its_user),
        # Not --ipc=host: logind removes a user's semaphores there when they log out.
        *("--shm-size", "32g", *(LIMITS if site.raises_limits else ())),
        *("--log-driver", "json-file", "--log-opt", "max-size=200m", "--log-opt", "max-file=3"),
        *_volume(home, HOME),
        *_volume(account["hub"], HUB, "" if deployment.online else ":ro"),
        *(_volume(store, str(layout.PREBUILT), ":ro") if deployment.modules else ()),
        *_asset_mounts(deployment, site),
        *(word for mount in mounts for word in ("-v", mount)),
        *(word for variable in [*variables, *secrets] for word in ("-e", variable)),
        *(*_supervised(deployment.image), *(["--hold"] if options.restart else [])),
        *("--", *server_command(deployment, sites, rank)),
    ]
    if any("\0" in word or len(word) > 100_000 for word in argv):
        remedy = "Put long text in a file, and name it as ./FILE."
        raise UsageError("a value has a null character, or over 100,000 characters", remedy)
    return Run(argv, [home, account["hub"]], files | (ray_files(home) if deployment.ray else {}))
