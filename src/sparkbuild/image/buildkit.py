"""Running a plan through BuildKit, with progress and a kept log."""

import shlex
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from sparkbuild import paths, terminal
from sparkbuild.dead_indexes import without_dead_indexes
from sparkbuild.engine import Engine
from sparkbuild.errors import PrerequisiteError
from sparkbuild.image import disk
from sparkbuild.image.build_log import CACHED, CANCELED, BuildLog, Step
from sparkbuild.image.build_progress import BuildProgress
from sparkbuild.image.memory_limit import limit_arguments
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import Plan
from sparkbuild.image.stages import PACKAGES
from sparkbuild.network import Network

KEPT_LOGS = 20
SETTINGS_VARIABLE = "SPARKBUILD_SECRET_SETTINGS"


@dataclass(frozen=True)
class Base:
    digest: str  # A registry's, or the engine's own ID for an image that came from none.
    local: bool


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Two builds would each count on the same free memory and disk, and a prune on neither."""
    paths.state().mkdir(parents=True, exist_ok=True)
    lock = FileLock(paths.state() / "build.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        terminal.notice("Waiting for another sparkbuild to finish.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def local_base(plan: Plan, engine: Engine) -> Base | None:
    image = engine.image(plan.base)
    if image is None or image.platform != plan.platform:
        return None
    if pinned := plan.base.partition("@")[2]:
        return Base(pinned, local=True)
    return Base(image.digests[0] if image.digests else image.id, local=True)


def find_base(plan: Plan, engine: Engine) -> Base:
    if base := local_base(plan, engine):
        return base
    if digest := engine.registry_digest(plan.base):
        return Base(digest, local=False)
    other = engine.image(plan.base)
    here = f"is {other.platform} here" if other else "is not here"
    raise PrerequisiteError(
        f"the base image {plan.base} {here}, and no registry offers it for {plan.platform}",
        "Check the network and 'docker login', or name another with --base. "
        "In a checkout, scripts/run bootstraps one from Debian's packages.",
    )


def _new_log(plan: Plan) -> Path:
    folder = paths.state() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("*.log"), reverse=True)[KEPT_LOGS - 1 :]:
        old.unlink()
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{plan.digest[:12]}.log"


def _network_arguments(network: Network, ca_folder: Path) -> list[str]:
    """No login is in these: the settings travel in the variable that they name."""
    arguments = [f"--secret=id=settings,env={SETTINGS_VARIABLE}"]
    if network.netrc:
        arguments.append(f'--secret=id=netrc,"src={network.netrc}"')
    # Mods get only what holds no login. No index at all: some have their token in the path.
    # A folder and not a secret for the CA, as Docker 26 hashes the whole image to mount a secret.
    if network.ca_bundle:
        ca_folder.mkdir()
        shutil.copyfile(network.ca_bundle, ca_folder / "ca")
        arguments.append(f'--secret=id=ca,"src={ca_folder}/ca"')
        arguments.append(f"--build-context=sparkbuild-ca={ca_folder}")
    open_proxies = (name for name, url in network.proxies.items() if "@" not in url)
    return arguments + [f"--build-arg={name}" for name in open_proxies]


def _show(step: Step, rows: terminal.Stages) -> None:
    if not step.outcome:
        rows.working(step.title, step.tail[-1] if step.tail else "")
    elif step.outcome in (CACHED, CANCELED):
        rows.finished(step.title, "")  # Its row goes without a word.
    else:
        rows.finished(step.title, step.outcome)


def run(
    plan: Plan,
    engine: Engine,
    base: Base,
    network: Network,
    building: BuildOptions,
    output: Sequence[str],
    earlier_turns: Iterable[Sequence[str]] = (),
) -> Path:
    """Build the plan's last stage into `output`, buildx's arguments for it. Return the log."""
    env = {SETTINGS_VARIABLE: without_dead_indexes(network).build_settings()}
    pinned = f"{plan.base.partition('@')[0]}@{base.digest}"
    arguments = [
        f"--platform={plan.platform}",
        f"--build-arg=BASE_ID={base.digest}" if base.local else f"--build-arg=BASE={pinned}",
        "--provenance=false",
    ]
    arguments += limit_arguments(plan, plan.base if base.local else pinned, engine)
    if building.network_mode:
        arguments.append(f"--network={building.network_mode}")
    log = BuildLog(plan.mods)
    log_path = _new_log(plan)
    with (
        paths.scratch() as scratch,
        log_path.open("a", buffering=1) as log_file,
        terminal.Stages("Building the image") as rows,
    ):
        # One level down, so that the context stays private although its modes are fixed.
        context = scratch / "context"
        plan.write_context(context)
        arguments += _network_arguments(network, scratch / "ca")
        progress = BuildProgress(plan.stages, engine.architecture, rows.job)

        def on_line(line: str) -> None:
            line = network.redact(line)
            print(line, file=log_file)
            if step := log.feed(line):
                _show(step, rows)
                progress.follow(log)

        try:
            for turn in chain(earlier_turns, [output]):
                command = [*arguments, *turn]
                print("docker buildx build", shlex.join(command), "CONTEXT", file=log_file)
                log.steps.clear()  # Each run numbers them anew.
                if status := engine.build([*command, str(context)], env, on_line):
                    break
        finally:
            if log.stage_finished(PACKAGES):
                disk.markers().mkdir(parents=True, exist_ok=True)
                disk.big_layers_marker(plan, engine).touch()
        if status:
            raise log.failure(str(log_path))
    for notice in log.notices:
        terminal.notice(notice)
    return log_path
