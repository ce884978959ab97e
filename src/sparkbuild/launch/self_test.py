"""Testing our kernels on every node before the server starts, while the GPUs are still empty."""

from collections.abc import Sequence
from dataclasses import replace

from sparkbuild import terminal
from sparkbuild.cluster.connection import results
from sparkbuild.cluster.transfer import Peer
from sparkbuild.formats.checks import OUR_KERNEL_PATCH, OUR_TILES_PATCH
from sparkbuild.formats.module_names import MOE, MOE_NVFP4
from sparkbuild.formats.rehearsal import FP8_GROUPED_GEMM, K64_TILES
from sparkbuild.image.contents import CONTENTS_LABEL
from sparkbuild.image.self_test import failures, read_verdict
from sparkbuild.launch.container import plan_self_test
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.site import Site
from sparkbuild.node import containers

# vllm.sparkbuild_gate reads these.
OFF_VARIABLE = "SPARKBUILD_KERNELS_OFF"
OWN_OFF_VARIABLE = {
    FP8_GROUPED_GEMM: "SPARKBUILD_FP8_GROUPED_GEMM_OFF",
    K64_TILES: "SPARKBUILD_K64_TILES_OFF",
}
PASSED = "passed"
STAGES = {FP8_GROUPED_GEMM: "testing sparkbuild's FP8 kernel", K64_TILES: "testing the K=64 tiles"}
UNTESTED = "they were not tested on all nodes before the start"

type Outcomes = dict[str, dict[str, str]]  # By what was tested, and then by host.


def _has_patch(peer: Peer, name: str) -> bool:
    """By the image's label, so that one of ours that is given with -t counts too."""
    image = peer.facts["image"]
    return image is not None and f'"{name}"' in image["labels"].get(CONTENTS_LABEL, "")


def _uses_tiles(deployment: Deployment) -> bool:
    """And has their module ready, as the test runs them from there."""
    if {MOE, MOE_NVFP4}.isdisjoint(deployment.modules):
        return False
    rehearsal = deployment.rehearsal
    return rehearsal is None or bool(rehearsal.untried) or K64_TILES in rehearsal.our_kernels


def subjects(deployment: Deployment, head: Peer) -> list[str]:
    """What is to be tested. The FP8 kernel always is, as that needs no module."""
    found = []
    if _has_patch(head, OUR_KERNEL_PATCH):
        found.append(FP8_GROUPED_GEMM)
    if _has_patch(head, OUR_TILES_PATCH) and _uses_tiles(deployment):
        found.append(K64_TILES)
    return [subject for subject in found if not _is_off(deployment, subject)]


def _is_off(deployment: Deployment, subject: str) -> bool:
    return any(deployment.env.get(name) for name in (OFF_VARIABLE, OWN_OFF_VARIABLE[subject]))


def _outcome(output: str) -> str:
    verdict = read_verdict(output)
    if "passed" not in verdict:
        return f"came to no verdict ({verdict['unfinished']})"
    if verdict["passed"]:
        return PASSED
    first = next(iter(failures(verdict)), "no details")
    return f"failed ({first})"


def _test(
    subject: str, deployment: Deployment, peers: Sequence[Peer], sites: Sequence[Site]
) -> dict[str, str]:
    output: dict[str, list[str]] = {peer.host: [] for peer in peers}
    with terminal.Stages() as stages:
        stages.working(STAGES[subject], "")
        tests = []
        for peer, site in zip(peers, sites, strict=True):
            test = plan_self_test(deployment, site, subject)
            collect = output[peer.host].append
            job = peer.node.stream(
                collect, containers.run_to_end, test.argv, test.folders, test.files
            )
            tests.append(job)
        results(tests)
        outcomes = {host: _outcome("".join(texts)) for host, texts in output.items()}
        stages.finished(
            STAGES[subject], "; ".join(f"{host} {said}" for host, said in outcomes.items())
        )
    return outcomes


def run(deployment: Deployment, peers: Sequence[Peer], sites: Sequence[Site]) -> Outcomes:
    """A verdict that a node remembers is not tested again."""
    to_test = subjects(deployment, peers[0])
    return {subject: _test(subject, deployment, peers, sites) for subject in to_test}


def by_host(outcomes: Outcomes) -> dict[str, str]:
    """Each node's first failure, or that it passed."""
    found: dict[str, str] = {}
    for of_subject in outcomes.values():
        for host, outcome in of_subject.items():
            if found.get(host, PASSED) == PASSED:
                found[host] = outcome
    return found


def with_one_verdict(deployment: Deployment, outcomes: Outcomes) -> Deployment:
    """What did not pass on all nodes serves on none: FlashInfer's tuner raises if they differ."""
    reasons: dict[str, str] = {}
    for subject, of_subject in outcomes.items():
        for host, outcome in of_subject.items():
            if outcome != PASSED:
                reasons.setdefault(subject, f"the self-test on {host} {outcome}")
    variables = {OWN_OFF_VARIABLE[subject]: reason for subject, reason in reasons.items()}
    if reasons and len(reasons) == len(outcomes):
        variables = {OFF_VARIABLE: next(iter(reasons.values()))}
    # If the server did ask for the tiles, each node would come to a verdict of its own.
    elif outcomes and K64_TILES not in outcomes and len(deployment.hosts) > 1:
        tiles_off = OWN_OFF_VARIABLE[K64_TILES]
        variables[tiles_off] = deployment.env.get(tiles_off) or UNTESTED
    return replace(deployment, env=deployment.env | variables)
