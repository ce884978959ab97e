"""Starting some work in the middle of a long import, as soon as the part that it needs is there."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sparkbuild.inside.verify.workers import Worker


class _Watcher:
    """Python asks it about each new module. It finds none, and only looks at what has arrived."""

    def __init__(self, module: str, attribute: str, work: Callable[[], object]) -> None:
        self._module = module
        self._attribute = attribute
        self._work = work
        self._has_started = False
        self.worker: Worker | None = None

    def find_spec(self, *_: object, **__: object) -> None:
        is_ready = hasattr(sys.modules.get(self._module), self._attribute)
        if is_ready and not self._has_started:
            self._has_started = True  # Before the fork, as the work may import too.
            self.worker = Worker(self._work, checks=[])


@contextmanager
def head_start(module: str, attribute: str, work: Callable[[], object]) -> Iterator[None]:
    """Fork `work` once the block's imports have defined that attribute, and then wait for it.

    It may fail or never start, so it should only fill a cache for what follows the block.
    """
    watcher = _Watcher(module, attribute, work)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
        if watcher.worker:
            watcher.worker.wait()
