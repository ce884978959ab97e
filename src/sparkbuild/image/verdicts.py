"""Trying each patch on the locked sources, before anything is built."""

import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.specifiers import SpecifierSet

from sparkbuild import downloads, process
from sparkbuild.errors import ConflictError, UsageError
from sparkbuild.image.plan import Plan
from sparkbuild.inside import layout, patching
from sparkbuild.inside.patchfile import (
    COMPILED,
    VLLM_SOURCE,
    Patch,
    PatchFormatError,
    parts,
    trees_for,
)
from sparkbuild.network import Network
from sparkbuild.recipe.lockfile import File


@dataclass(frozen=True)
class Finding:
    patch: str
    tree: str
    version: str
    verdict: str
    detail: str


def cutlass_version(read: Callable[[str], bytes]) -> str:
    header = read("include/cutlass/version.h").decode()
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header))


def _origin(tree: str, plan: Plan) -> tuple[File, str]:
    """The archive that holds a tree, and the tree's folder in it."""
    sources = plan.lock.sources
    if tree == "cutlass":
        return sources.cutlass, sources.cutlass.folder
    if tree == VLLM_SOURCE:
        return sources.vllm, sources.vllm.folder.split("/")[0]
    package = "vllm" if tree.startswith("vllm") else "flashinfer-python"
    return plan.lock.wheel(package, plan.architecture), layout.INSTALLED_TREES[tree]


@contextmanager
def _reader(tree: str, plan: Plan, network: Network) -> Iterator[Callable[[str], bytes]]:
    origin, subfolder = _origin(tree, plan)
    archive = downloads.cached(origin.model_dump(), network)
    if tree != VLLM_SOURCE:
        with zipfile.ZipFile(archive) as wheel:
            yield lambda name: wheel.read(str(Path(subfolder, name)))
        return
    with tarfile.open(archive, "r|gz") as sdist:
        files = {
            name: file.read()
            for member in sdist
            if (name := member.name.removeprefix(f"{subfolder}/")).startswith(COMPILED)
            and member.isfile()
            and (file := sdist.extractfile(member))
        }
    yield files.__getitem__


def _without_effect(patch: Patch, tree: str, folder: Path) -> str:
    """Why a change of the patch would not reach the image, if one would not."""
    changed = patching.changed_paths(patch, folder)
    if tree == VLLM_SOURCE:
        external = [name for name in changed if name.startswith("cmake/external_projects/")]
        return external[0] + " is for a project that is not rebuilt" if external else ""
    outside = [name for name in changed if not name.startswith(f"{patch.project}/")]
    if patch.project == "cutlass" or not outside:
        return ""
    compiled = patch.project == "vllm" and outside[0].startswith(COMPILED)
    return (
        f"{outside[0]} is not in the {patch.project} wheel" + " (see 'strategy: source')" * compiled
    )


def _verdict(patch: Patch, tree: str, version: str, folder: Path) -> patching.Verdict:
    if why := _without_effect(patch, tree, folder):
        detail = f"{why}, so the change would have no effect; to drop it, name it under Excludes"
        return patching.Verdict(patching.CONFLICTS, detail)
    verdict = patching.apply(patch, folder)
    in_range = SpecifierSet(patch.versions).contains(version, prereleases=True)
    if in_range or verdict.verdict == patching.UPSTREAM:
        return verdict
    tried = verdict.detail or "its diff does apply"
    return patching.Verdict(
        patching.CONFLICTS, f"it is for {patch.project} {patch.versions}; {tried}"
    )


def _judge_tree(tree: str, plan: Plan, network: Network) -> Iterator[Finding]:
    patches = parts(plan.patches, tree)
    with _reader(tree, plan, network) as read, TemporaryDirectory() as scratch:
        for patch in patches:
            try:
                patching.copy_needed([patch], read, Path(scratch))
            except PatchFormatError as error:
                raise UsageError(f"{patch.path}: {error}", "Make it again with git diff.") from None
        is_cutlass = tree.endswith("cutlass")
        version = cutlass_version(read) if is_cutlass else _origin(tree, plan)[0].version
        for patch in patches:
            verdict = _verdict(patch, tree, version, Path(scratch))
            yield Finding(patch.name, tree, version, verdict.verdict, verdict.detail)


def judge(plan: Plan, network: Network) -> list[Finding]:
    trees = [tree for tree in trees_for(plan.build.strategy) if parts(plan.patches, tree)]
    if trees:
        process.require("git")
    findings = [finding for tree in trees for finding in _judge_tree(tree, plan, network)]
    order = [patch.name for patch in plan.patches]
    return sorted(findings, key=lambda finding: order.index(finding.patch))


def refuse_conflicts(findings: list[Finding]) -> None:
    if conflicts := [f for f in findings if f.verdict == patching.CONFLICTS]:
        lines = (f"{f.patch} conflicts with {f.tree} {f.version}: {f.detail}" for f in conflicts)
        remedy = "Update the patch, pin a version that it fits, or take it out of build.patches."
        raise ConflictError("\n".join(lines), remedy)
