"""Getting a rehearsal: from the cache, or else by running one on a node that has the image."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from sparkbuild import paths, terminal
from sparkbuild.cluster import folder_transfer
from sparkbuild.cluster.topology import LOOPBACK
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.rehearsal import BROKEN, RESULT_PREFIX
from sparkbuild.image.plan import kernel_cache_name
from sparkbuild.launch.assets import hub_token
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.rehearsal import small_files
from sparkbuild.launch.rehearsal.question import Question, assets_of
from sparkbuild.launch.rehearsal.result import Rehearsal
from sparkbuild.launch.server_log import ServerLog
from sparkbuild.launch.site import Site
from sparkbuild.node import containers, folder_files, folders

STAGE = "rehearsing"
BACKENDS = ("attention", "moe", "dense")


def log_file() -> Path:
    """All that vLLM said in the last rehearsal."""
    return paths.state() / "rehearsal.log"


def _folder(question: Question) -> Path:
    """It has the answer of each image."""
    return folders.cached_files() / folders.REHEARSALS / "answers" / question.key


def _record(question: Question, image: str, content: str) -> Path:
    return _folder(question) / f"{kernel_cache_name(image)}@{content}"


def _read(record: Path) -> Rehearsal | None:
    with suppress(OSError, ValidationError):
        return Rehearsal.model_validate_json(record.read_bytes())
    return None


def remembered(deployment: Deployment) -> Rehearsal | None:
    """With no engine and no network. The image of either platform will do."""
    if deployment.foreign_image:  # Only our own tags say what an image holds.
        return None
    found = [small_files.on_this_machine(asset) for asset in assets_of(deployment)]
    files = [each for each in found if each]
    if len(files) < len(found):
        return None
    folder = _folder(Question(deployment, files))
    if not folder.exists():  # Working out the images' names takes longer than all of the above.
        return None
    for image in deployment.image_choice.names_on_any_platform():
        for record in folder.glob(f"{kernel_cache_name(image)}@*"):
            return _read(record)
    return None


def read_output(output: str) -> Rehearsal:
    log = ServerLog()
    result = None
    for line in output.splitlines():
        if not line.startswith(RESULT_PREFIX):
            log.feed(line)
            continue
        with suppress(ValueError):  # The container was stopped as it wrote this.
            result = json.loads(line.removeprefix(RESULT_PREFIX))
    if result is None:
        return Rehearsal(outcome=BROKEN, message=log.failure().cause)
    # As a real start is read, so that the two can be compared.
    backends = {kind: log.backends[kind] for kind in BACKENDS}
    return Rehearsal(**result, backends=backends, warnings=log.warnings)


def _send(files: Sequence[small_files.SmallFiles], here: Peer, holder: Peer) -> None:
    for each in files:
        place = folder_files.cached_place(each.name)
        contents = {
            peer: peer.node.call(folder_files.describe, place, True).result()
            for peer in (here, holder)
        }
        folder_transfer.send_folder("model's small files", here, {holder: place}, contents)


def _run(question: Question, here: Peer, holder: Peer) -> Rehearsal:
    for each in question.files:
        each.make()
    if holder is not here:
        _send(question.files, here, holder)
    site = Site(holder.host, holder.node.local, holder.facts["account"], LOOPBACK)
    run = question.run_on(site)
    output: list[str] = []
    start = time.monotonic()
    with terminal.Stages("Asking vLLM whether it can serve the model") as stages:
        stages.working(STAGE, "asking the image's vLLM what it will do")
        holder.node.stream(
            output.append, containers.run_to_end, run.argv, run.folders, run.files
        ).result()
        stages.finished(STAGE, f"done in {time.monotonic() - start:.0f} s")
    paths.write(log_file(), "".join(output))
    return read_output("".join(output))


def ask(deployment: Deployment) -> Question:
    """This fetches the model's small files, unless this machine has them."""
    token = hub_token(deployment.secrets)
    files = [small_files.gather(asset, token) for asset in assets_of(deployment)]
    if not files[0].has_configuration:
        message = f"{deployment.assets[0].source} has no config.json"
        raise PrerequisiteError(message, "Only a model in Hugging Face's layout is rehearsed.")
    return Question(deployment, files)


def obtain(question: Question, here: Peer, holder: Peer) -> Rehearsal:
    """`holder` has the image. It may be `here`."""
    deployment = question.deployment
    image = holder.facts["image"]
    assert image
    record = _record(question, deployment.image, image["content"])
    if earlier := _read(record):
        return earlier
    rehearsal = _run(question, here, holder)
    # A refusal may be mended in a mounted file, of which the key knows nothing.
    if rehearsal.accepted:
        paths.write(record, rehearsal.model_dump_json())
    return rehearsal
