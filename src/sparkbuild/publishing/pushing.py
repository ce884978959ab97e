"""From a verified image to its content tag in a registry."""

import json
import time
from dataclasses import dataclass

from sparkbuild import terminal
from sparkbuild.engine import Engine, Image
from sparkbuild.errors import HostError, UsageError
from sparkbuild.image.building import origin_labels
from sparkbuild.image.plan import Plan
from sparkbuild.image.reports import Report
from sparkbuild.image.stages import checkpoints
from sparkbuild.publishing import publication, sbom, tags
from sparkbuild.publishing.publication import Facts, Publication, content_tag
from sparkbuild.registry import transfer
from sparkbuild.registry.client import Registry
from sparkbuild.registry.documents import MANIFEST, Blob, Manifest, manifest_blob

LARGEST_LAYER = 10**10  # GHCR's limit. Docker Hub states none.
SETTLING_SECONDS = 2


@dataclass(frozen=True)
class Pushed:
    publication: Publication
    uploaded_bytes: int


def _refuse_big_layers(image: Image, engine: Engine) -> None:
    if (largest := max(engine.layer_sizes(image.id))) > LARGEST_LAYER:
        limit = terminal.gigabytes(LARGEST_LAYER)
        raise UsageError(
            f"a layer has {terminal.gigabytes(largest)}, and registries take at most {limit}",
            "Split the mod that makes it, and mount models rather than copy them in.",
        )


def _as_verified(pushed: Manifest, image: Image, registry: Registry) -> Manifest:
    """The engine pushes by name, so make sure that the name still meant this image."""
    config = json.loads(registry.blob(pushed.config).content) if pushed.config else {}
    layers, labels = (
        config.get("rootfs", {}).get("diff_ids"),
        config.get("config", {}).get("Labels"),
    )
    if (layers, labels) != (list(image.layers), image.labels):
        message = "the engine pushed another image than the verified one, so nothing was published"
        raise HostError(message, "Try again.")
    return pushed


def _claim(index: Blob, plan: Plan, incoming: str, registry: Registry) -> Publication:
    """Create the content tag, or take the one that another publisher was first to create.

    Registries need not offer a conditional write. So each publisher shows its index under the
    shared tag and waits. Those who overlap all read the same one back, and write the same bytes;
    one who comes later finds the content tag after its own wait.
    """
    registry.put_manifest(index, incoming)
    time.sleep(SETTLING_SECONDS)
    rival = publication.read(registry.manifest(incoming))
    chosen = rival.index if rival and rival.facts.content == plan.digest else index
    return publication.of_plan(registry.create_tag(chosen, content_tag(plan)), plan, registry)


def push(plan: Plan, image: Image, report: Report, engine: Engine, registry: Registry) -> Pushed:
    assert report.passed and report.image_id == image.id
    _refuse_big_layers(image, engine)
    documents = {
        "sbom": sbom.describe(plan, image, engine),
        "lock": json.loads(plan.lock.text()),
        "report": report.as_json(),
    }
    terminal.notice(f"Pushing {plan.image} to {registry.repository}")
    incoming = tags.INCOMING + plan.architecture
    moved = transfer.push(engine, registry, image.id, incoming)
    pushed = _as_verified(registry.part(moved.digest).manifest, image, registry)
    assert pushed.config
    standard = {k: v for k, v in image.labels.items() if k.startswith("org.opencontainers.")}
    labels = standard | origin_labels()
    manifest = manifest_blob(
        MANIFEST,
        config=pushed.config.as_oci(),
        layers=[layer.as_oci() for layer in pushed.layers],
        annotations=labels,
    )
    facts = Facts(
        format=publication.FORMAT,
        tag=content_tag(plan),
        content=plan.digest,
        platform=plan.platform,
        compressed_bytes=sum(layer.size for layer in pushed.layers),
        checkpoints={point.key: " ".join(point.later) for point in checkpoints(plan)},
    )
    index = publication.write(registry, manifest, facts, labels, documents)
    # One image store names a layer by its content, and the other by its compressed form.
    sent = {
        layer.digest: layer.size
        for layer, content in zip(pushed.layers, image.layers, strict=True)
        if moved.layers & {layer.digest[7:19], content[7:19]}
    }
    return Pushed(_claim(index, plan, incoming, registry), sum(sent.values()))
