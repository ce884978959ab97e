"""Trying each patch on the locked sources, before anything is built."""

import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.specifiers import SpecifierSet

from sparkbuild import downloads, process
from sparkbuild.errors import ConflictError, UsageError
from sparkbuild.image.plan import Plan
from sparkbuild.inside import layout, patching
from sparkbuild.inside.patchfile import Patch, PatchFormatError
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
    """The wheel that holds a tree, and the tree's folder in it."""
    if tree == "cutlass":
        return plan.lock.sources.cutlass, plan.lock.sources.cutlass.folder
    package = "vllm" if tree == "vllm" else "flashinfer-python"
    return plan.lock.wheel(package, plan.architecture), layout.INSTALLED_TREES[tree]


def _verdict(patch: Patch, version: str, folder: Path) -> patching.Verdict:
    if patch.project != "cutlass":
        changed = patching.changed_paths(patch, folder)
        if outside := [name for name in changed if not name.startswith(f"{patch.project}/")]:
            return patching.Verdict(
                patching.CONFLICTS,
                f"{outside[0]} is not in the {patch.project} wheel, so the change would have no "
                "effect; to drop it, name it under Excludes",
            )
    verdict = patching.apply(patch, folder)
    in_range = SpecifierSet(patch.versions).contains(version, prereleases=True)
    if in_range or verdict.verdict == patching.UPSTREAM:
        return verdict
    tried = verdict.detail or "its diff does apply"
    return patching.Verdict(
        patching.CONFLICTS, f"it is for {patch.project} {patch.versions}; {tried}"
    )


def _judge_tree(tree: str, plan: Plan, network: Network) -> Iterator[Finding]:
    origin, subfolder = _origin(tree, plan)
    patches = [patch for patch in plan.patches if tree in patch.trees]
    archive = downloads.cached(origin.model_dump(), network)
    with zipfile.ZipFile(archive) as wheel, TemporaryDirectory() as scratch:

        def read(name: str) -> bytes:
            return wheel.read(str(Path(subfolder, name)))

        for patch in patches:
            try:
                patching.copy_needed([patch], read, Path(scratch))
            except PatchFormatError as error:
                raise UsageError(f"{patch.path}: {error}", "Make it again with git diff.") from None
        version = cutlass_version(read) if tree.endswith("cutlass") else origin.version
        for patch in patches:
            verdict = _verdict(patch, version, Path(scratch))
            yield Finding(patch.name, tree, version, verdict.verdict, verdict.detail)


def judge(plan: Plan, network: Network) -> list[Finding]:
    trees = list(dict.fromkeys(tree for patch in plan.patches for tree in patch.trees))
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
