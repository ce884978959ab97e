"""Our images in the engine, with what their labels say of them."""

import json
from dataclasses import dataclass

from sparkbuild.engine import Engine, Image
from sparkbuild.errors import UsageError
from sparkbuild.image import reports
from sparkbuild.image.cleanup import stale_tags
from sparkbuild.image.contents import carried
from sparkbuild.image.plan import INPUTS_LABEL, is_content_tag

CREATED_LABEL = "org.opencontainers.image.created"


@dataclass(frozen=True)
class Listed:
    id: str
    content_tag: str | None
    names: list[str]  # Its other tags: a recipe's readable one, and the user's own.
    platform: str
    vllm: str  # Empty for mods on top of someone else's image.
    bytes: int  # Unpacked, with the layers that it shares.
    created: str
    verified: bool  # On this machine, by this release's checks.
    in_use: bool  # By a container, even a stopped one.
    old: bool  # `prune` would remove it.


def _is_verified(image: Image) -> bool:
    try:
        contents = carried(image.id, image.labels)
    except UsageError:
        return False
    return reports.remembered(contents, image.id) is not None


def our_images(engine: Engine) -> list[Listed]:
    in_use = engine.images_in_use()
    listed = []
    for image in engine.images(INPUTS_LABEL):
        if not image.labels[INPUTS_LABEL]:  # An image on top of ours can only empty a label.
            continue
        tags = sorted(image.tags)
        content_tag = next(filter(is_content_tag, tags), None)
        entry = Listed(
            id=image.id,
            content_tag=content_tag,
            names=[tag for tag in tags if tag != content_tag],
            platform=image.platform,
            vllm=json.loads(image.labels[INPUTS_LABEL]).get("vllm", ""),
            bytes=engine.unpacked_size(image),
            created=image.labels.get(CREATED_LABEL, ""),
            verified=_is_verified(image),
            in_use=image.id in in_use,
            old=bool(stale_tags([image], in_use)),
        )
        listed.append(entry)
    return sorted(listed, key=lambda entry: entry.created, reverse=True)
