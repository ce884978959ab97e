"""The one way in which a command gets an image: find it, pull it or build it, and verify it."""

from collections.abc import Sequence

from sparkbuild.engine import Engine
from sparkbuild.image import builder, disk
from sparkbuild.image.checkpoints import Seed
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import Plan
lazy from sparkbuild.publish import publication, pull
lazy from sparkbuild.registry.client import Registry

WITH_LAYERS = "-with-layers"  # Ends the tag that keeps optional packages from being pruned.


def provide_image(
    plan: Plan,
    options: BuildOptions,
    engine: Engine,
    readable_tag: str,
    more_tags: Sequence[str] = (),
    seed: Seed | None = None,
) -> builder.Outcome:
    """An image that fails verification gets no tag, and the outcome's report says why."""
    pulled = False
    if options.pull_from:
        pulled = pull.take(plan, options.pull_from, engine)
    tags = tags_for(plan, options, readable_tag, more_tags)
    outcome = builder.ensure_image(plan, readable_tag, tags, engine, options, seed)
    outcome.pulled = pulled
    if (outcome.built or pulled) and not plan.derived:
        # That tag would keep the recipe's previous image from being pruned.
        engine.remove_image(readable_tag + WITH_LAYERS)
    return outcome


def disk_needed(plan: Plan, options: BuildOptions, engine: Engine) -> int:
    """The bytes that `provide_image` will take on the engine's disk."""
    if plan.derived or builder.existing(plan, engine):
        return 0
    if options.pull_from and (published := publication.find(plan, Registry(options.pull_from))):
        return disk.bytes_to_pull(plan, published.facts.compressed_bytes, engine)
    return disk.bytes_to_build(plan, engine, options.disk_promised)


def tags_for(
    plan: Plan, options: BuildOptions, readable_tag: str, more_tags: Sequence[str]
) -> list[str]:
    """The readable tag always names a verified image of the recipe as it is written."""
    if options.verify and not plan.derived:
        return [readable_tag, *more_tags]
    if options.verify and plan.added_packages and not plan.mods:
        return [readable_tag + WITH_LAYERS, *more_tags]
    return [*more_tags]
