"""Starting each contender in turn, alone on the machines, and measuring it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from sparkbuild import terminal
from sparkbuild.bench import benchy, ceiling, quality, scoring, statistics
from sparkbuild.bench.contenders import SPECULATION, Entrant
from sparkbuild.bench.gpu_jobs import refuse_shared_gpu
from sparkbuild.bench.results import Contender, MeasuredStart, Results, Workload
from sparkbuild.cluster import remembered
from sparkbuild.errors import HostError, UsageError, VerificationError
from sparkbuild.image.options import BuildOptions
from sparkbuild.launch import arguments, choices, preparation, startup
from sparkbuild.launch.decision import decide
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.options import Options
from sparkbuild.launch.survey import Survey
from sparkbuild.recipe.serve_rules import FP8_FROM_BATCH

NAME = "bench"
NAMED_PACKAGES = ("vllm", "flashinfer-python", "torch", "triton")


def deployments(entrants: Sequence[Entrant], options: Options) -> list[Deployment]:
    decided: list[Deployment] = []
    for number, entrant in enumerate(entrants):
        own = decide(replace(options, name=NAME), recipe=entrant.recipe)
        # An autotuner's choices for one must not serve the other.
        shares_image = any(other.image == own.image for other in decided)
        cache = f"-{NAME}-{number}" if shares_image else ""
        settings = {key: value for key, value in own.settings.items() if not key.startswith("ssl-")}
        decided.append(replace(own, settings=settings, cache=cache))
    return decided


def describe(entrant: Entrant, deployment: Deployment) -> Contender:
    lock = deployment.recipe.locked[1]
    versions = {}
    if not deployment.foreign_image:  # The lock says nothing of another's image.
        versions = {name: at for name, at in lock.versions().items() if name in NAMED_PACKAGES}
    given = [deployment.settings, deployment.env, deployment.hosts, deployment.mounts]
    return Contender(
        label=entrant.label,
        model=deployment.assets[0].argument,
        image=deployment.image,
        versions=versions,
        settings=hashlib.sha256(json.dumps(given).encode()).hexdigest()[:16],
    )


def reach(deployment: Deployment, moe: Sequence[str], kernels: str, workload: Workload) -> str:
    """Whether the workload gets to the patched kernels, in words that follow "the workload"."""
    chosen = {choices.backend_name(name) for name in moe}
    never = "never reaches the patched kernels"
    if deployment.recipe.is_twin:
        return ""
    if kernels == "off":
        return f"{never}: they did not pass their self-test"
    patches = {patch.name for patch in deployment.recipe.patches} if kernels == "on" else set()
    if "FLASHINFER_CUTLASS" in chosen and "flashinfer/sm120-k64-tiles" in patches:
        return "reaches the K=64 tiles wherever FlashInfer's autotuner prefers them"
    if patches and not moe:
        return "may reach the patched kernels: vLLM did not name its MoE backend"
    if not ("VLLM_CUTLASS" in chosen and patches):
        return f"{never}: its MoE backend is {', '.join(moe) or 'none'}"
    vllm = Version(deployment.recipe.locked[1].version_of("vllm"))
    default_first = "33" if vllm.release >= (0, 36) else "9"
    # The smallest batch that our kernel takes.
    first = deployment.env.get(FP8_FROM_BATCH) or default_first
    drafts = arguments.as_map(deployment.settings.get(SPECULATION)).get("num_speculative_tokens", 0)
    if first == "never" or max(workload.prompt_tokens) * max(workload.concurrency) < int(first):
        return f"{never}: Triton takes all of its batches"
    if max(workload.concurrency) * (1 + int(drafts)) < int(first):
        return f"reaches our FP8 kernel in prefill only: Triton takes batches under {first} tokens"
    return f"reaches our FP8 kernel in batches of {first} tokens or more"


def _machines(survey: Survey) -> list[dict[str, str]]:
    for peer in survey.peers:
        refuse_shared_gpu(peer.host, peer.facts["containers"])
    machines = []
    for peer in survey.peers:
        for gpu in peer.facts["gpus"]:
            machine = peer.facts["machine"][:8]
            machines.append({"gpu": gpu["name"], "driver": gpu["driver"], "machine": machine})
    return machines


def _turn(
    prepared: preparation.Prepared, results: Results, text: benchy.Text, scores: bool
) -> MeasuredStart:
    deployment, survey = prepared
    workload = results.workload
    seed = len(results.rounds)  # All get the same prompts in one round.
    with startup.started(deployment, survey) as server:
        server.wait_until_up()
        output = server.prove()
        cases, accepted = benchy.measure(server, survey, workload, text, seed)
        answers = scoring.score(server.ask) if scores else None
        backends = server.backends()
        how = reach(deployment, backends["moe"], server.our_kernels(), workload)
    return MeasuredStart(
        backends=backends,
        reach=how,
        output=output,
        cases=cases,
        acceptance=accepted,
        rehearsal=server.against_rehearsal(),
        ceiling=ceiling.of(deployment, _machines(survey)),
        answers=answers,
    )


def run(
    decided: Mapping[str, Deployment],
    results: Results,
    folder: Path,
    text: benchy.Text,
    building: BuildOptions,
    may_drop: bool = False,
) -> None:
    """Add the missing rounds to `results`, and save it after each. `decided` is by label."""

    def start(index: int) -> MeasuredStart | str:
        """Or why the server failed, if it may be dropped."""
        deployment = decided[results.contenders[index].label]
        scores = bool(results.precision) and quality.answers_of(results, index) is None
        with preparation.nodes_of(deployment) as nodes:
            prepared = preparation.prepare(deployment, nodes, building)
            machines = _machines(prepared.survey)
            if index == 0:
                if results.rounds and machines != results.machines:
                    message = f"the GPUs or their driver are not those of the rounds in {folder}"
                    raise UsageError(message, "Start afresh, with another --output.")
                results.machines = machines
            remembered.mark_busy(deployment.hosts)
            try:
                return _turn(prepared, results, text, scores)
            except (HostError, VerificationError) as error:
                if not (may_drop and index):
                    raise
                return str(error)

    # Every build comes first: it can fail, and it would put minutes between the turns of a round.
    if len(decided) > 1 and not results.finished:
        one_for_each_image = {deployment.image: deployment for deployment in decided.values()}
        for deployment in one_for_each_image.values():
            with preparation.nodes_of(deployment) as nodes:
                _machines(preparation.prepare(deployment, nodes, building).survey)
    while not results.finished:
        number = len(results.rounds)
        labels = [contender.label for contender in results.contenders]
        turns = {}
        for index in statistics.order(len(labels), number):
            terminal.notice(f"Round {number + 1} of {results.workload.rounds}: {labels[index]}")
            turns[index] = start(index)
        starts = []
        for index, turn in sorted(turns.items()):
            if isinstance(turn, str):
                terminal.notice(f"{labels[index]} is left out: {turn}")
                results.drop(labels[index], turn)
            else:
                starts.append(turn)
        results.rounds.append(starts)
        results.save(folder)
