"""Having the engine push and pull an image's layers."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from sparkbuild import terminal
from sparkbuild.engine import Engine, Event
from sparkbuild.errors import HostError
from sparkbuild.registry import deadline
from sparkbuild.registry.client import Registry
from sparkbuild.registry.session import printable
from sparkbuild.retrying import Transient, retrying

ATTEMPTS = 3  # Within each, the engine tries a layer five times.
SHORTEST_TOKEN_SECONDS = 60  # By the token specification. GitLab's last 5 or 15 minutes.
# The engine passes on a registry's words, and not its status. The first match wins.
REFUSALS = {
    403: r"denied|insufficient_scope|403 Forbidden",
    401: r"unauthorized|authentication required|no basic auth|401 Unauthorized",
    404: r"name unknown|repository .* not (found|exist)",
    400: r"manifest invalid|tag invalid|quota|\b413 |too large",
}
MOVING = {"Pushing": "sent", "Downloading": "received", "Extracting": "unpacked"}
MOVED = ("Pushed", "Pull complete")


@dataclass
class Moved:
    digest: str = ""
    layers: set[str] = field(default_factory=set)  # As the engine abbreviates their digests.

    def includes(self, layer_digest: str) -> bool:
        return layer_digest.removeprefix("sha256:")[:12] in self.layers


def _failure(registry: Registry, said: str, pushing: bool, seconds: float) -> Exception:
    host = registry.repository.host
    # An upload's URL can hold a signature.
    said = printable(re.sub(r"\?[^\s\"]+", "", said))
    if "no space left" in said:
        if pushing:  # The engine only reads its layers then.
            message = f"the disk of {host} is full: {said}"
            return HostError(message, "Make room there, and publish again.")
        return HostError(f"the engine's disk is full: {said}", "Run 'sparkbuild prune --cache'.")
    if re.search("x509|HTTP response to HTTPS", said):
        remedy = "Give the engine its CA in /etc/docker/certs.d."
        return HostError(f"the engine does not trust {host}: {said}", remedy)
    for status, pattern in REFUSALS.items():
        if not re.search(pattern, said, re.IGNORECASE):
            continue
        if status == 401 and seconds >= SHORTEST_TOKEN_SECONDS:  # Our own request got through.
            message = f"the engine's token for {host} expired within {seconds:.0f} s: {said}"
            return Transient(message)
        return registry.session.refusal(status, said)
    dropped = re.search("EOF|connection reset|broken pipe|closed network", said)
    what = "was dropped" if dropped else "failed"
    return Transient(f"the engine's connection to {host} {what}: {said}")


class _Transfer:
    """`wait` is a request of our own, because the engine does not tell us of Retry-After."""

    def __init__(
        self,
        registry: Registry,
        start: Callable[[], Iterable[Event]],
        wait: Callable[[], object],
        pushing: bool,
    ) -> None:
        self._registry = registry
        self._start = start
        self._wait = wait
        self._pushing = pushing
        self._moved = Moved()
        self._arriving: dict[str, tuple[int, int]] = {}  # Each layer's bytes so far, and in all.
        self._watch = deadline.Watch(registry.repository.host)

    def _note(self, event: Event, stages: terminal.Stages) -> None:
        status = event.get("status", "")
        layer = event.get("id", "")
        if status in MOVING:
            progress = event.get("progressDetail", {})
            done = progress.get("current", 0)
            stages.working(f"layer {layer}", f"{terminal.size(done)} {MOVING[status]}")
            if self._pushing:
                self._watch.progressed(layer, done, progress.get("total", 0))
            elif status == "Downloading":
                self._arriving[layer] = done, progress.get("total", 0)
                arrived, known = map(sum, zip(*self._arriving.values(), strict=True))
                stages.job.doing = terminal.size(arrived)
                stages.job.measure(arrived, known, is_all=False)  # Others have yet to start.
        elif status in MOVED:
            self._moved.layers.add(layer)
            self._watch.finished(layer)
            stages.finished(f"layer {layer}", status.lower())
        elif status.startswith("Retrying"):
            self._watch.failed(layer)
            stages.working(f"layer {layer}", status)
        elif digest := re.search(r"[Dd]igest: (sha256:\w+)", status):
            self._moved.digest = digest[1]

    def _once(self) -> None:
        self._wait()
        started = time.monotonic()
        with terminal.Stages("" if self._pushing else "Pulling the image") as stages:
            for event in self._start():
                said = event.get("error") or event.get("errorDetail", {}).get("message")
                if said:
                    seconds = time.monotonic() - started
                    raise _failure(self._registry, said, self._pushing, seconds)
                self._note(event, stages)
        if not self._moved.digest:
            raise Transient("the engine stopped before the transfer ended")

    def _while_layers_arrive(self) -> Moved:
        """A try that finished a layer does not count, as the next has less to move."""
        while True:
            finished = len(self._moved.layers)
            try:
                self._once()
            except Transient as failure:
                self._watch.all_failed()
                if len(self._moved.layers) == finished:
                    raise
                terminal.notice(f"{failure}. Going on with what is left.")
            else:
                return self._moved

    def run(self) -> Moved:
        return retrying(self._while_layers_arrive, ATTEMPTS)


def _auth_config(registry: Registry) -> dict[str, str] | None:
    """With None the library sends Docker's login, or no header, which Docker 28.3.3 refuses."""
    return None if registry.session.login else {}


def push(engine: Engine, registry: Registry, image_id: str, tag: str) -> Moved:
    name = f"{registry.repository}:{tag}"
    try:
        engine.tag(image_id, name)
        start = partial(engine.push, name, _auth_config(registry))
        return _Transfer(registry, start, registry.check_push, pushing=True).run()
    finally:
        engine.remove_image(name)


def pull(engine: Engine, registry: Registry, digest: str, tag: str) -> None:
    """Afterwards `tag` is the image's only new name, so that `prune` can free it."""
    name = f"{registry.repository}@{digest}"
    start = partial(engine.pull, name, _auth_config(registry))
    _Transfer(registry, start, partial(registry.part, digest), pushing=False).run()
    engine.tag(name, tag)
    engine.remove_image(name)
