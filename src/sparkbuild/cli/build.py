"""`build`."""

import shlex
from typing import Annotated

from typer import Option, Typer

from sparkbuild import DEFAULT_PLATFORM, DEFAULT_RECIPE, terminal
from sparkbuild.cli.options import builds, common
from sparkbuild.cli.options.command import Command
from sparkbuild.cli.verify import show_report
from sparkbuild.errors import UsageError
lazy from sparkbuild import provision
lazy from sparkbuild.cluster import remembered, ssh
lazy from sparkbuild.cluster.image_transfer import copy_image
lazy from sparkbuild.engine import connect
lazy from sparkbuild.image import disk, last_built
lazy from sparkbuild.image.options import BuildOptions
lazy from sparkbuild.image.plan import Plan, is_content_tag, make_plan, with_thin_layers
lazy from sparkbuild.image.reports import refuse_failures
lazy from sparkbuild.image.verification import checks_for
lazy from sparkbuild.lock.freshness import refreshed
lazy from sparkbuild.publish import pull
lazy from sparkbuild.recipe import consent, optional_packages
lazy from sparkbuild.recipe.flags import Flags
lazy from sparkbuild.recipe.loader import load_recipe
lazy from sparkbuild.recipe.model import checked_reference
lazy from sparkbuild.recipe.optional_packages import Need
lazy from sparkbuild.recipe.origins import Origin
lazy from sparkbuild.recipe.whole import Recipe

LAST_CLUSTER = "+"  # What --copy-to alone stands for. No host has this name.

app = Typer()


class _BuildCommand(Command):
    when_alone = {"--copy-to": LAST_CLUSTER, "-c": LAST_CLUSTER}


def _hosts(copy_to: tuple[str, ...]) -> list[str]:
    if copy_to != (LAST_CLUSTER,):
        return ssh.parse_hosts(copy_to)
    hosts = remembered.cluster()
    if not hosts:
        raise UsageError("no nodes are remembered yet", "Name them: --copy-to a,b")
    return hosts


def _full_tag(tag: str) -> str:
    if "@" in checked_reference(tag, "--tag") or is_content_tag(tag):
        raise UsageError(f"--tag: {tag} would pass for an image's content", "Choose a plain name.")
    last_part = tag.rpartition("/")[2]  # A colon before it belongs to a registry's port.
    return tag if ":" in last_part else f"{tag}:latest"


def _show_plan(
    plan: Plan, tags: list[str], verify: bool, extras: dict[str, list[str]], as_json: bool
) -> None:
    needed = disk.cold_build_bytes(plan, containerd_store=False)
    in_turns = disk.bytes_in_turns(plan)
    on_containerd = disk.cold_build_bytes(plan, containerd_store=True)
    checks = checks_for(plan.contents) if verify else []
    if as_json:
        terminal.result_json(
            {
                "image": plan.image,
                "tags": tags,
                "platform": plan.platform,
                "inputs": plan.inputs,
                "checks": checks,
                **extras,
                "disk_bytes": needed,
                "least_disk_bytes": in_turns,
                "containerd_disk_bytes": on_containerd,
            }
        )
        return
    rows = {
        "tags": ", ".join(tags),
        **plan.inputs,
        "checks": ", ".join(checks),
        "disk, with no cache": terminal.gigabytes(needed),
        "at the least": terminal.gigabytes(in_turns),
        "on the containerd store": terminal.gigabytes(on_containerd),
    }
    for name, values in extras.items():
        if values:
            rows[name.replace("_", " ")] = "; ".join(values)
    terminal.table(["image", plan.image], rows.items())


def ready_to_build(recipe: Recipe, building: BuildOptions, trusted: bool) -> Recipe:
    """With consent, and with a lock for its flags and folders as they are now."""
    consent.require(recipe, serving=False, trusted=trusted)
    folders = (pin.path for _, pin in recipe.settings.build if isinstance(pin, Origin))
    if recipe.flag_lock or any(folders):
        return refreshed(recipe, building)
    return recipe


def _show_unresolved(recipe: Recipe, as_json: bool) -> None:
    blocker = f"the image's tag depends on the commits behind {shlex.join(recipe.flags.words())}"
    if as_json:
        inputs = recipe.settings.build.pins.model_dump()
        terminal.result_json({"image": None, "inputs": inputs, "blockers": [blocker]})
    else:
        terminal.result(f"Not known yet: {blocker}. A real build fetches them first.")


def _needs(recipe: Recipe, plan: Plan) -> list[Need]:
    """The optional packages that its server asks for. One that cannot be had stops no build."""
    if recipe.settings.serve.image:
        return []
    needs = optional_packages.needs_of(recipe.settings.serve)
    for need in needs:
        if mistake := optional_packages.refusal(need, plan.lock, recipe.mods):
            message, remedy = mistake
            terminal.notice(f"{message}. {remedy}")
    return needs


def _add_layers(
    on_top: Plan, building: BuildOptions, readable: str, hosts: list[str], sent: dict[str, int]
) -> dict[str, int]:
    """Now, so that a launch needs no network. Return what the hosts have been sent in all."""
    with connect() as engine:
        outcome = provision.provide_image(on_top, building, engine, readable)
    if outcome.report:
        refuse_failures(outcome.report, on_top.unverified_image)
    terminal.notice(f"With {' and '.join(on_top.added_packages)}, for launch: {on_top.image}")
    if not hosts:
        return sent
    more = copy_image(on_top.image, provision.tags_for(on_top, building, readable, ()), hosts)
    return {host: sent[host] + more[host] for host in hosts}


def _summary(built: bool, pulled: bool, size: int, verified: bool, tags: list[str]) -> str:
    if built:
        done = "Built"
    elif pulled:
        done = "Pulled"
    else:
        done = "Up to date"
    facts = [terminal.gigabytes(size), "verified" if verified else "not verified"]
    if tags:
        facts.append(f"also tagged {', '.join(tags)}")
    return f"{done}: {', '.join(facts)}"


@app.command(
    rich_help_panel="Images",
    epilog="Example: sparkbuild build --recipe qwen35-122b",
    cls=_BuildCommand,
)
def build(
    name: common.Recipe = DEFAULT_RECIPE,
    platform: builds.Platform = DEFAULT_PLATFORM,
    base: builds.Base = None,
    tag: Annotated[
        tuple[str, ...],
        Option(
            "--tag",
            "-t",
            description="One more name for the image; may be repeated.",
            metavar="NAME",
        ),
    ] = (),
    vllm_repo: builds.VllmRepo = "",
    vllm_ref: builds.VllmRef = "",
    flashinfer_ref: builds.FlashinferRef = "",
    apply_vllm_pr: builds.VllmPullRequests = (),
    apply_flashinfer_pr: builds.FlashinferPullRequests = (),
    gpu_arch: builds.GpuArch = "",
    prebuild: builds.Prebuild = False,
    mods_dir: common.ModsDir = (),
    network_mode: builds.NetworkMode = None,
    pull_from: builds.PullFrom = None,
    verify: builds.Verify = True,
    copy_to: Annotated[
        tuple[str, ...],
        Option(
            "--copy-to",
            "-c",
            description="Also send it to these nodes; alone, to the last cluster.",
            metavar="[NODES]",
        ),
    ] = (),
    trusted: common.Trust = False,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Build, verify and tag a recipe's image."""
    flags = Flags(
        vllm_repo=vllm_repo,
        vllm_ref=vllm_ref,
        flashinfer_ref=flashinfer_ref,
        apply_vllm_pr=apply_vllm_pr,
        apply_flashinfer_pr=apply_flashinfer_pr,
        gpu_arch=gpu_arch,
        prebuild=prebuild,
    )
    recipe = load_recipe(name, flags=lambda _: flags)
    extra_tags = [_full_tag(each) for each in tag]
    source = builds.repository_of(pull_from)
    building = BuildOptions(network_mode, verify, source)
    terminal.notices(recipe.dropped)
    hosts = _hosts(copy_to)
    if not dry_run:
        recipe = ready_to_build(recipe, building, trusted)
    elif recipe.flag_lock and not recipe.flag_lock.exists():
        _show_unresolved(recipe, as_json)
        return
    plan = make_plan(recipe, platform, base)
    readable = plan.readable_tag(recipe)
    tags = provision.tags_for(plan, building, readable, extra_tags)
    if plan.architecture == "amd64" and plan.build.arch.startswith("sm_121"):
        terminal.notice(
            f"{plan.build.arch} is the Spark's. An RTX 5090 or PRO 6000 needs 'arch: sm_120f'."
        )
    needs = _needs(recipe, plan)
    if dry_run:
        on_top = with_thin_layers(plan, needs)
        asked = consent.questions(recipe, serving=False, trusted=trusted)
        extras = {
            "thin_layers": list(on_top.added_packages) if on_top else [],
            "pull_from": [str(source)] if source else [],
            "copy_to": hosts,
            "consent": asked,
        }
        _show_plan(plan, tags, verify, extras, as_json)
        return

    with connect() as engine:
        if source and pull.prefers_prebuilt(recipe, plan, base, source, engine):
            recipe = recipe.prebuilt()
            plan = make_plan(recipe, platform, base)
        outcome = provision.provide_image(plan, building, engine, readable, extra_tags)
        size = engine.unpacked_size(outcome.image)
    report = outcome.report
    good = report is None or report.passed
    has_content_tag = good or plan.image in outcome.image.tags
    image = plan.image if has_content_tag else plan.unverified_image
    sent = {}
    layered = None
    if good:
        last_built.remember(recipe, platform, base)
        if hosts:
            sent = copy_image(plan.image, tags, hosts)
        if on_top := with_thin_layers(plan, needs):
            layered = on_top.image
            sent = _add_layers(on_top, building, readable, hosts, sent)

    if as_json:
        terminal.result_json(
            {
                "image": image,
                "tags": tags if good else [],
                "platform": plan.platform,
                "image_with_layers": layered,
                "id": outcome.image.id,
                "size": size,
                "built": outcome.built,
                "pulled": outcome.pulled,
                "changed": outcome.changed,
                "seconds": {stage: round(took, 1) for stage, took in outcome.seconds.items()},
                "log": outcome.log,
                "copied_bytes": sent,
                "verification": report.as_json() if report else None,
            }
        )
    elif report and outcome.seconds:
        show_report(report)
    if report:
        refuse_failures(report, image)
    if not as_json:
        terminal.notice(_summary(outcome.built, outcome.pulled, size, report is not None, tags))
        terminal.result(image)
