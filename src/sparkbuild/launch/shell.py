"""The `docker run` of a shell, in a container that does not stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkbuild.launch import mounts
from sparkbuild.launch.container import Run, as_its_user
from sparkbuild.launch.environment import HOME
from sparkbuild.node.folders import Account


@dataclass(frozen=True)
class Wishes:
    command: Sequence[str]
    mounts: Sequence[str]
    env: Sequence[str]
    network: str | None
    gpu: bool
    root: bool
    on_a_terminal: bool


def plan_shell(image: str, platform: str, wishes: Wishes, account: Account, with_init: bool) -> Run:
    argv = ["docker", "run", "--rm", "--interactive", "--pull", "never", "--platform", platform]
    if with_init:  # A container's first process ignores Ctrl-C, unless it has a handler.
        argv.append("--init")
    if wishes.on_a_terminal:
        argv.append("--tty")
    if wishes.network:
        argv += ["--network", wishes.network]
    if wishes.gpu:
        argv += ["--gpus", "all"]

    files: dict[str, str] = {}
    if wishes.root:
        argv += ["--user", "0:0"]
    else:  # As a server runs, so that what it writes into a mount is the user's.
        user_options, files = as_its_user(account)
        argv += [*user_options, "--tmpfs", f"{HOME}:exec,mode=1777", "-e", f"HOME={HOME}"]

    folders = []
    for typed in wishes.mounts:
        mount = mounts.at_home(mounts.for_any_node(typed, Path()), account["home"])
        source = Path(mount.partition(":")[0])
        if source.is_absolute() and not source.exists():
            folders.append(str(source))
        argv += ["-v", mount]
    for assignment in wishes.env:
        argv += ["-e", assignment]

    # Another's image may have a server for its entry point.
    program, *arguments = wishes.command or ["bash"]
    argv += [f"--entrypoint={program}", image, *arguments]
    return Run(argv, folders, files)
