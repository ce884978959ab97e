"""The registry as a build cache: starting a build from the layers of a published image.

BuildKit's own registry cache needs another builder or image store than Docker's default, and on
Docker 26 its inline cache can miss every layer after a small change of the lock.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from sparkbuild import terminal
from sparkbuild.engine import Engine
from sparkbuild.image import buildkit
from sparkbuild.image.checkpoints import Checkpoint, Seed, checkpoints
from sparkbuild.image.plan import Plan
from sparkbuild.node.image_store import SEED_TAG
from sparkbuild.publish import incoming, publication, tags
from sparkbuild.publish.publication import Publication
from sparkbuild.registry import transfer
from sparkbuild.registry.client import Registry
from sparkbuild.registry.documents import CONFIG, MANIFEST, json_blob, manifest_blob
from sparkbuild.registry.session import Denied

MOST_CANDIDATES = 30


def _candidates(plan: Plan, own: Sequence[str], registry: Registry) -> list[Publication]:
    """The plan's own tags first: their users hold those layers."""
    # The image that was pushed last may be this run's, and have no readable tag yet.
    likeliest = [*own, incoming.tag_for(plan)]
    try:
        listed = registry.tags(missing_ok=True)
    except Denied as denial:
        terminal.notice(f"notice: {denial}, so other recipes' layers are not reused.")
        listed = likeliest
    first = [tag for tag in likeliest if tag in listed]
    readable = [tag for tag in listed if tags.is_readable(tag)]
    in_order = list(dict.fromkeys(first + readable))
    candidates = []
    for tag in in_order[:MOST_CANDIDATES]:
        published = publication.read(registry.manifest(tag))
        if published and published.facts.platform == plan.platform:
            candidates.append(published)
    return candidates


def cut(config: dict[str, Any], later: Sequence[str]) -> dict[str, Any] | None:
    """An image's configuration without its last instructions, if those are `later`."""
    kept = config["history"][: -len(later)]
    dropped = config["history"][-len(later) :]
    instructions = []
    set_later: set[str] = set()
    for entry in dropped:
        words = entry.get("created_by", "").split()
        instruction = words[0] if words else ""
        instructions.append(instruction)
        if instruction == "ENV":
            set_later.update(word.partition("=")[0] for word in words)
    if instructions != list(later):
        return None

    settings = config["config"]
    variables = [pair for pair in settings["Env"] if pair.partition("=")[0] not in set_later]
    ours = ("sparkbuild.", "org.opencontainers.image.")
    labels = {name: text for name, text in settings["Labels"].items() if not name.startswith(ours)}
    with_layer = [entry for entry in kept if not entry.get("empty_layer")]
    layers = config["rootfs"]["diff_ids"][: len(with_layer)]
    return config | {
        "config": settings | {"Env": variables, "Labels": labels},
        "history": kept,
        "rootfs": {"type": "layers", "diff_ids": layers},
    }


def _seed(
    source: Publication, point: Checkpoint, registry: Registry, engine: Engine
) -> Seed | None:
    whole = registry.manifest(source.image.digest)
    if whole is None or whole.manifest.config is None:
        return None
    config = json.loads(registry.blob(whole.manifest.config).content)
    # What follows the point in that image is its own, and need not be what follows it in ours.
    later = source.facts.checkpoints[point.key].split()
    shorter = cut(config, later)
    if shorter is None:
        return None
    kept = shorter["rootfs"]["diff_ids"]
    config_blob = json_blob(CONFIG, shorter)
    registry.put_blob(config_blob)
    layers = whole.manifest.layers[: len(kept)]
    seed = manifest_blob(MANIFEST, config=config_blob.descriptor(), layers=layers)
    registry.put_manifest(seed)
    size = terminal.size(sum(layer.size for layer in layers))
    terminal.notice(f"Starting from {len(layers)} layers of {source.facts.tag} ({size})")
    return Seed(
        stage=point.stage,
        reference=f"{registry.repository}:{SEED_TAG}@{seed.digest}",
        base_digest=source.label("base.digest"),
        has_wheels=not point.stage.startswith(("sparkbuild-system", "sparkbuild-packages-")),
        top_layer=kept[-1],
        pull=partial(transfer.pull, engine, registry, seed.digest),
    )


def _longest(plan: Plan, own: Sequence[str], registry: Registry, engine: Engine) -> Seed | None:
    candidates = _candidates(plan, own, registry)
    base = buildkit.local_base(plan, engine) if plan.own_base else None
    if base:
        candidates = [each for each in candidates if each.label("base.digest") == base.digest]
    if not candidates:
        return None
    for point in checkpoints(plan):
        for source in candidates:
            if point.key not in source.facts.checkpoints:
                continue
            if seed := _seed(source, point, registry, engine):
                return seed
    return None


def find(plan: Plan, own: Sequence[str], registry: Registry, engine: Engine) -> Seed | None:
    """The longest run of layers that a published image has in common with the plan."""
    try:
        return _longest(plan, own, registry, engine)
    except Denied as denial:
        terminal.notice(f"notice: {denial}, so the build starts from no published layer.")
        return None
