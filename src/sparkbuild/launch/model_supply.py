"""Getting the models onto every node: downloading them here, and copying shards as they arrive.

It needs no image and no GPU, so `start` can also be all that an `Overlap` runs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

from sparkbuild.cluster import folder_transfer
from sparkbuild.cluster.transfer import Peer
from sparkbuild.launch.assets import incomplete
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.overlap import Overlap, Stopped
from sparkbuild.launch.survey import Survey, lacking_copies
from sparkbuild.node.folder_files import Files
lazy from sparkbuild.launch import hub  # Slow to import, and a model that is here needs none.

# A download's files as they arrive, then whether all of them did.
type Arrivals = SimpleQueue[Files | bool]


def is_needed(survey: Survey) -> bool:
    """Whether any machine lacks any file, or has one too many."""
    for index, source in survey.sources.items():
        if not isinstance(source, Peer):
            return True
        if lacking_copies(source.facts["models"][index], index, survey):
            return True
    return False


def _download(survey: Survey, arrivals: list[Arrivals], overlap: Overlap) -> None:
    try:
        for listing, queue in zip(survey.downloads, arrivals, strict=True):
            hub.download(listing, queue.put, overlap.stopping)
            queue.put(True)
    except BaseException:
        for queue in arrivals:
            queue.put(False)
        raise


def _batches(queue: Arrivals) -> Iterator[Files]:
    """Each has all that arrived while the one before was copied."""
    while True:
        waiting = [queue.get()]
        while not queue.empty():
            waiting.append(queue.get())
        if False in waiting:
            raise Stopped
        batch: Files = {}
        for files in waiting:
            if isinstance(files, dict):
                batch |= files
        if batch:
            yield batch
        if True in waiting:
            return


def _copy_arrivals(survey: Survey, arrivals: list[Arrivals]) -> None:
    assert survey.here
    for listing, queue in zip(survey.downloads, arrivals, strict=True):
        expected = listing.entries(listing.files)
        batches = _batches(queue)
        folder_transfer.send_as_they_come(
            survey.here, survey.peers, listing.place, expected, batches
        )


def _copy_whole(deployment: Deployment, survey: Survey) -> None:
    """The assets that some machine has whole."""
    for index, source in survey.sources.items():
        if isinstance(source, Peer):
            commit = source.facts["models"][index]["commit"]
            wanted = partial(deployment.assets[index].wanted, hashed=True, commit=commit)
            folder_transfer.send_model(index, wanted, source, survey.peers)


def start(
    deployment: Deployment, survey: Survey, overlap: Overlap, look_again: Callable[[], Survey]
) -> None:
    """`look_again` is called after the downloads, on another thread. It may raise to refuse."""
    arrivals: list[Arrivals] = [SimpleQueue() for _ in survey.downloads]

    def copy() -> None:
        _copy_whole(deployment, survey)
        if not survey.downloads:
            return
        _copy_arrivals(survey, arrivals)
        # The small files are left, and the links that make a node's blobs a model.
        later = look_again()
        for index, source in later.sources.items():
            if not isinstance(source, Peer):
                raise incomplete(deployment.assets[index])
        _copy_whole(deployment, later)

    overlap.start(partial(_download, survey, arrivals, overlap))
    overlap.start(copy)
