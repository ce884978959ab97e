"""Taking a published image instead of building it."""

from sparkbuild import paths, terminal
from sparkbuild.engine import Engine
from sparkbuild.errors import HostError
from sparkbuild.image import builder, buildkit, disk
from sparkbuild.image.plan import Plan, make_plan
from sparkbuild.node import layers
from sparkbuild.node.image_store import SEED_TAG
from sparkbuild.publish import publication
from sparkbuild.recipe.whole import Recipe
from sparkbuild.registry import transfer
from sparkbuild.registry.client import Registry
from sparkbuild.registry.names import Repository


def _make_whole(plan: Plan, reference: str, engine: Engine) -> None:
    """The containerd store skips the file of a layer that it has unpacked from another file.

    Such an image cannot be copied or pushed, and before Docker 29.1.2 it shows no labels.
    BuildKit makes the same image from the files that the engine has, and fetches any others.
    """
    described = layers.describe(plan.unverified_image)
    partial = engine.image(plan.unverified_image)
    if partial is None or (described and described["whole"]):
        return
    said: list[str] = []
    options = ["--pull", "--load", "--provenance=false", f"--platform={plan.platform}"]
    with paths.scratch() as context:
        (context / "Dockerfile").write_text(f"FROM {reference}\n")
        options += [f"--tag={plan.unverified_image}", str(context)]
        failed = engine.build(options, {}, said.append)
    whole = engine.image(plan.unverified_image)
    if failed or (whole and whole.id != partial.id):
        engine.remove_image(partial.id)
    if failed:
        raise HostError(f"the pull of {reference} failed: {' '.join(said[-1:])}", "Try again.")


def take(plan: Plan, repository: Repository, engine: Engine) -> bool:
    """Return whether it pulled. The image is left for `ensure_image` to verify and tag."""
    if plan.derived or builder.existing(plan, engine):
        return False
    registry = Registry(repository)
    published = publication.find(plan, registry)
    if published is None:
        registry.check_exists()  # A misspelt repository is an error, and not a reason to build.
        terminal.notice(f"{repository} has no {publication.content_tag(plan)}.")
        return False
    with buildkit.one_at_a_time():
        if builder.existing(plan, engine):  # Another run made it while this one waited.
            return False
        disk.check_pull(plan, published.facts.compressed_bytes, engine)
        size = terminal.size(published.facts.compressed_bytes)
        terminal.notice(f"Pulling {repository}:{published.facts.tag} ({size} in all)")
        transfer.pull(engine, registry, published.image.digest, plan.unverified_image)
        if engine.uses_containerd_store:
            _make_whole(plan, f"{repository}:{SEED_TAG}@{published.image.digest}", engine)
        if pulled := engine.image(plan.unverified_image):
            builder.adopt(pulled)
        if not builder.existing(plan, engine):
            engine.remove_image(plan.unverified_image)
            message = f"{repository}:{published.facts.tag} was not built from this recipe's inputs"
            raise HostError(message, "Find out who may write there, or leave out --pull-from.")
    return True


def prefers_prebuilt(
    recipe: Recipe, plan: Plan, base: str | None, repository: Repository, engine: Engine
) -> bool:
    """Whether to take the image that has the recipe's modules in it, in place of `plan`'s."""
    if plan.build.prebuild or not plan.build.modules or builder.existing(plan, engine):
        return False
    twin = make_plan(recipe.prebuilt(), plan.platform, base)
    return bool(builder.existing(twin, engine) or publication.find(twin, Registry(repository)))
