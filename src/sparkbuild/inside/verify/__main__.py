"""verify GROUP...: run checks, and print a line of JSON for each. A group is NAME,NAME,...

Under emulation every import costs seconds. So the groups that need torch are forked from one
process that has imported it, and all of them share one stand-in for the driver.
"""

import gc
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sparkbuild.formats.checks import GROUPS
from sparkbuild.inside.verify import fake_gpu, image
from sparkbuild.inside.verify.workers import Worker, answer

STRANGER = 54321  # A uid and gid that the image does not know.
SPECS = {check.name: check for group in GROUPS for check in group}
# Imports make millions of objects and almost no garbage.
OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def function_of(name: str) -> Callable[[], image.Found]:
    path = f"sparkbuild.inside.verify.{SPECS[name].function}"
    function: Callable[[], image.Found] = pkgutil.resolve_name(path)
    return function


def describe(error: Exception) -> str:
    if isinstance(error, image.Failed):
        return str(error)
    # A compiler's whole output may be in the message; its first error says the most.
    first = re.search(r".*(error:|not found|cannot find).*", str(error))
    return f"{type(error).__name__}: {first[0] if first else error}"[:800]


def run_checks(names: Sequence[str]) -> None:
    for name in names:
        try:
            summary, facts = function_of(name)()
        except Exception as error:  # Whatever upstream's code raises, the check has failed.
            answer(name, passed=False, summary=describe(error))
        else:
            answer(name, passed=True, summary=summary, facts=facts)


def _run_in_spare_time(names: Sequence[str]) -> None:
    os.nice(10)  # Importing torch and FlashInfer and then compiling is the longest chain.
    run_checks(names)


def _run_with_torch(groups: list[list[str]]) -> None:
    try:
        import torch  # noqa: F401
    except Exception as error:
        # A second try would stumble over the half that is imported, and hide this cause.
        for group in groups:
            for name in group:
                if SPECS[name].torch:
                    answer(name, passed=False, summary=describe(error))
        groups = [[name for name in group if not SPECS[name].torch] for group in groups]
    for worker in [Worker(partial(run_checks, group), group) for group in groups]:
        worker.wait()


def run_groups(groups: list[list[str]]) -> None:
    workers = []
    with_torch = []
    for group in groups:
        if any(SPECS[name].torch for name in group):
            with_torch.append(group)
        else:
            workers.append(Worker(partial(_run_in_spare_time, group), group))
    if with_torch:
        names = [name for group in with_torch for name in group]
        workers.append(Worker(partial(_run_with_torch, with_torch), names))
    for worker in workers:
        worker.wait()


def main(*groups: str) -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or importing NumPy starts threads before a fork.
    with suppress(image.Failed, OSError):
        fake_gpu.install(image.capability())
    os.setgroups([])
    os.setgid(STRANGER)
    os.setuid(STRANGER)
    run_groups([group.split(",") for group in groups])


if __name__ == "__main__":
    main(*sys.argv[1:])
