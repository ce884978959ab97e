"""Compiling FlashInfer's modules before the weights load, on one node for all."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from sparkbuild import terminal
from sparkbuild.cluster import folder_transfer, transfer
from sparkbuild.cluster.connection import results
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import BuildError
from sparkbuild.launch.container import module_store, plan_compile
from sparkbuild.launch.deployment import Deployment
from sparkbuild.node import containers, folder_files
from sparkbuild.node.folder_files import FolderContents, FolderPlace

FAILURE = re.compile(r"(?m)^.*(?:error:|Error:|Killed|the watchdog stopped it).*")
PROGRESS = re.compile(r"(?m)^\[(\S+) (\d+)/(\d+)\]")


def _describe(
    store: FolderPlace, peers: Sequence[Peer], hashed: bool
) -> dict[Peer, FolderContents]:
    contents = results(peer.node.call(folder_files.describe, store, hashed) for peer in peers)
    return dict(zip(peers, contents, strict=True))


def _compile(deployment: Deployment, peers: Sequence[Peer]) -> None:
    terminal.notice(f"Preparing FlashInfer's {', '.join(deployment.modules)}, once for this image.")
    first_errors: dict[Peer, str] = {}
    with terminal.overview() as display, terminal.job("Compiling the model's kernels") as job:
        seen: set[str] = set()

        def show(peer: Peer, text: str) -> None:
            if failure := FAILURE.search(text):
                first_errors.setdefault(peer, failure[0])
            if peer is not peers[0]:  # The others do the same work.
                return
            for name, done, units in PROGRESS.findall(text):
                job.doing = f"{name}, {done} of {units} files"
                if name not in seen:
                    display.milestone(job, job.doing)
                    seen.add(name)
                job.measure(int(done), int(units), is_all=seen >= set(deployment.modules))

        runs = {peer: plan_compile(deployment, peer.facts["account"]) for peer in peers}
        compiling = []
        for peer, run in runs.items():
            on_log = partial(show, peer)
            compiling.append(
                peer.node.stream(on_log, containers.run_to_end, run.argv, run.folders, run.files)
            )
        for peer, status in zip(peers, results(compiling), strict=True):
            if status:
                cause = first_errors.get(peer, f"it exited with status {status}")
                raise BuildError(
                    f"FlashInfer's modules did not compile on {peer.host}: {cause[:500]}",
                    "Finished units are kept. '--ignore modules' leaves them to the server.",
                )


def provide(
    deployment: Deployment, peers: Sequence[Peer], await_image: Callable[[list[Peer]], object]
) -> bool:
    """Return whether there was anything to do. `await_image` is given the nodes that compile."""
    if not deployment.modules:
        return False
    store = folder_files.cached_place(module_store(deployment))
    needed = {f"{name}.json" for name in deployment.modules}
    stored = _describe(store, peers, hashed=False)
    lacking = [peer for peer in peers if not needed.issubset(stored[peer]["files"])]
    if not lacking:
        return False

    # A node that has them is best. Next is this machine, which reaches any other through ssh.
    source = min(peers, key=lambda peer: (peer in lacking, not peer.node.local))
    others = [peer for peer in lacking if peer is not source]
    if not (source.node.local or transfer.can_spread([source], others)):
        await_image(lacking)
        _compile(deployment, lacking)
        return True
    if source in lacking:
        await_image([source])
        _compile(deployment, [source])
    if others:
        contents = _describe(store, peers, hashed=True)
        folder_transfer.send_folder("modules", source, dict.fromkeys(others, store), contents)
    return True
