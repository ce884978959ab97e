"""Getting every node ready: building, downloading, copying and compiling, between checks.

    checks ─┬─ image ── checks ─┬─ rehearsal ── checks ── modules ─┬─ checks
            │                   └─ the image to the nodes ─────────┤
            ├─ download                                            │
            └─ shards to the nodes ── checks ── the other files ───┘

With an image at hand, the rehearsal is part of the first checks.
"""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sparkbuild import terminal
from sparkbuild.cluster import image_transfer, transfer
from sparkbuild.cluster.connection import Node, connected
from sparkbuild.cluster.transfer import Peer
from sparkbuild.errors import HostError, SparkbuildError, UsageError
from sparkbuild.image import reports
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import Plan
from sparkbuild.launch import checks, image_checks, model_supply, modules
from sparkbuild.launch.checks import Finding
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.overlap import Overlap
from sparkbuild.launch.rehearsal import before_launch
from sparkbuild.launch.survey import Survey, image_source, take_survey, with_new_facts
from sparkbuild.node import layers
lazy from sparkbuild import provision
lazy from sparkbuild.engine import connect
lazy from sparkbuild.image import builder, last_built
lazy from sparkbuild.publish import pull

MEMORY = ("memory", "load-peak", "parallel")  # The checks that a memory plan decides.
# Compilers and a half-copied image would fail these. The last checks judge them.
UPSET_BY_OTHER_LEGS = (*MEMORY, "disk", "image")


@contextmanager
def nodes_of(deployment: Deployment) -> Iterator[list[Node]]:
    """The deployment's nodes, then this machine if it is not among them."""
    if not deployment.hosts:
        remedy = "Name them with --nodes a,b, or pass --solo to try one."
        message = f"{deployment.recipe.name} needs {deployment.placement.size} nodes"
        raise UsageError(message, remedy)
    with connected(deployment.hosts, with_this_machine=True) as nodes:
        yield nodes


def prefers_prebuilt(deployment: Deployment, building: BuildOptions) -> bool:
    """Whether there is an image that has the modules in it, which spares compiling them."""
    if not (building.pull_from and deployment.modules):
        return False
    choice = deployment.image_choice
    plan = choice.builds[0]
    if plan.build.prebuild:
        return False
    with connect() as engine:
        return pull.prefers_prebuilt(choice.recipe, plan, choice.base, building.pull_from, engine)


def build_image(deployment: Deployment, building: BuildOptions, remember: bool = True) -> None:
    """With `remember`, its recipe and platform become the defaults of the next launch."""
    choice = deployment.image_choice
    with connect() as engine:
        for plan in choice.builds:
            readable = plan.readable_tag(choice.recipe)
            outcome = provision.provide_image(plan, building, engine, readable)
            if outcome.report:
                reports.refuse_failures(outcome.report, plan.unverified_image)
            is_new = outcome.built or choice.recipe.flags.prebuild
            if remember and is_new and not plan.derived:
                last_built.remember(choice.recipe, plan.platform, choice.base)


def _is_current(plan: Plan, here: Peer) -> bool:
    """As `build` judges it, so an image whose base has been replaced is not."""
    if plan.derived or not here.facts["image"]:
        return False
    with connect() as engine:
        return builder.existing(plan, engine) is not None


def _has_image(deployment: Deployment, survey: Survey, verify: bool) -> bool:
    """Whether it is ready to be copied to the nodes that lack it."""
    assert survey.here
    if builds := deployment.image_choice.builds:
        if not _is_current(builds[-1], survey.here):
            return False
        return not verify or image_checks.verification_report(deployment, survey) is not None
    holder = image_source(survey)
    if holder is None:
        return False
    if holder is survey.here:
        return True
    holders, others = image_transfer.split_by_image(holder, survey.peers)
    return transfer.can_spread(holders, others)


def get_image(
    deployment: Deployment, here: Node, building: BuildOptions, remember: bool = True
) -> None:
    """Pull it or build it, on this machine."""
    choice = deployment.image_choice
    if choice.foreign:  # The checks know only what our own recipes put into an image.
        building = replace(building, verify=False)
    if choice.foreign and not here.call(layers.describe, choice.foreign).result():
        with terminal.job(f"Pulling {choice.foreign}"):
            here.call(layers.pull, choice.foreign, choice.platform).result()
    if choice.builds:
        build_image(deployment, building, remember)


def _beside_download(building: BuildOptions, survey: Survey) -> BuildOptions:
    """So that a build leaves the download its room, if they share a disk."""
    if not (survey.here and survey.downloads):
        return building
    disks = survey.here.facts["disks"]
    if disks["hub"]["device"] != disks["engine"]["device"]:
        return building
    missing = sum(listing.missing_bytes for listing in survey.downloads)
    return replace(building, disk_promised=missing + transfer.SPARE_BYTES)


def survey_before_work(
    deployment: Deployment, nodes: Sequence[Node], building: BuildOptions
) -> Survey:
    """It counts the disk for a build that will run beside a download.

    A build by itself makes its own check.
    """
    survey = take_survey(deployment, nodes)
    if survey.here and survey.downloads and deployment.image_choice.builds:
        # The checks, or else the build itself, say what is wrong with the engine or a registry.
        with suppress(SparkbuildError), connect() as engine:
            plan = deployment.image_choice.builds[0]
            if needed := provision.disk_needed(plan, _beside_download(building, survey), engine):
                survey.image_bytes[survey.here] = needed
    return survey


def _image_holder(deployment: Deployment, survey: Survey) -> Peer:
    holder = image_source(survey)
    if holder is None:
        raise HostError(f"{deployment.image} has just been removed", "Try again.")
    return holder


class Prepared(NamedTuple):
    deployment: Deployment  # With its rehearsal, if there could be one.
    survey: Survey


class _Preparation:
    def __init__(self, deployment: Deployment, nodes: list[Node], building: BuildOptions) -> None:
        self._deployment = deployment
        self._nodes = nodes
        self._building = building
        self._awaits_rehearsal = before_launch.is_wanted(deployment)
        self._overlap = Overlap(nodes)
        self._image_copy: Future[None] | None = None
        self._awaiting_image: list[Peer] = []  # Those that the copy is for.
        self._has_worked = False

    def _check(self, survey: Survey, but: Collection[str] = ()) -> list[Finding]:
        findings = checks.examine(self._deployment, survey, self._building.pull_from)
        checks.refuse_failures([each for each in findings if each.check not in but])
        return findings

    def _check_before_rehearsal(self, survey: Survey) -> None:
        """What is wrong anyway need not wait. Of the memory, vLLM knows better than our sums."""
        self._check(survey, but=MEMORY if self._awaits_rehearsal else ())

    def _rehearse(self, survey: Survey, holder: Peer) -> None:
        self._deployment = before_launch.rehearsed(self._deployment, survey, holder)
        self._awaits_rehearsal = False

    def _checked_after_download(self) -> Survey:
        survey = take_survey(self._deployment, self._nodes)
        self._check(survey, but=UPSET_BY_OTHER_LEGS)
        return survey

    def _checked_meanwhile(self, earlier: Survey) -> Survey:
        """Each leg can take long enough for a port or the memory to go."""
        survey = with_new_facts(self._deployment, self._nodes, earlier)
        self._check_before_rehearsal(survey)
        return survey

    def _provide_image(self, survey: Survey) -> Survey:
        assert survey.here
        deployment = self._deployment
        if _has_image(deployment, survey, self._building.verify and not deployment.foreign_image):
            return survey
        self._has_worked = True
        get_image(deployment, survey.here.node, _beside_download(self._building, survey))
        return self._checked_meanwhile(survey)

    def _start_copying_image(self, survey: Survey) -> None:
        holder = _image_holder(self._deployment, survey)
        _, self._awaiting_image = image_transfer.split_by_image(holder, survey.peers)
        if self._awaiting_image:
            self._has_worked = True
            send = partial(image_transfer.send_image, self._deployment.image, holder, survey.peers)
            self._image_copy = self._overlap.start(send)

    def _await_image(self, survey: Survey, peers: Sequence[Peer]) -> None:
        """Until these nodes have it. The copy brings their facts up to date."""
        if self._image_copy and any(peer in self._awaiting_image for peer in peers):
            self._image_copy.result()
            self._image_copy = None
            self._checked_meanwhile(survey)

    def _own_leg(self, survey: Survey, display: terminal.Overview) -> None:
        if model_supply.is_needed(survey):
            self._has_worked = True
            model_supply.start(
                self._deployment, survey, self._overlap, self._checked_after_download
            )
        display.more_to_come = True
        survey = self._provide_image(survey)
        self._start_copying_image(survey)
        if self._awaits_rehearsal:
            holder = before_launch.native_holder(survey)
            # A node rehearses what this machine cannot run.
            self._await_image(survey, [holder] if holder else survey.peers)
            if holder := before_launch.native_holder(survey):
                self._rehearse(survey, holder)
            self._awaits_rehearsal = False
            self._check(survey)
        display.more_to_come = False
        if modules.provide(self._deployment, survey.peers, partial(self._await_image, survey)):
            self._has_worked = True

    def run(self, display: terminal.Overview) -> tuple[Prepared, list[Finding]]:
        survey = survey_before_work(self._deployment, self._nodes, self._building)
        if self._awaits_rehearsal and (holder := before_launch.native_holder(survey)):
            self._check_before_rehearsal(survey)
            self._rehearse(survey, holder)
        findings = self._check(survey)
        self._overlap.run(partial(self._own_leg, survey, display))
        if self._has_worked:
            survey = take_survey(self._deployment, self._nodes)
            findings = self._check(survey)
        return Prepared(self._deployment, survey), findings


def prepare(deployment: Deployment, nodes: list[Node], building: BuildOptions) -> Prepared:
    """Call it on the main thread. After a failure, the nodes may be closed."""
    with terminal.overview() as display:
        prepared, findings = _Preparation(deployment, nodes, building).run(display)
    for finding in findings:
        if finding.result == "note":
            terminal.notice(
                f"{finding.host}: {finding.check}: {finding.found}. {finding.fix}".strip()
            )
    return prepared
