"""Build settings from the command line. They count as the recipe's own would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from sparkbuild.errors import UsageError
from sparkbuild.recipe.model import Build
from sparkbuild.recipe.origins import UPSTREAM, Origin


@dataclass(frozen=True)
class Flags:
    vllm_repo: str = ""
    vllm_ref: str = ""
    flashinfer_ref: str = ""
    apply_vllm_pr: Sequence[str] = ()
    apply_flashinfer_pr: Sequence[str] = ()
    gpu_arch: str = ""
    prebuild: bool = False

    def words(self) -> list[str]:
        return [
            word
            for name, given in vars(self).items()
            for value in ([given] if isinstance(given, str | bool) else given)
            if value
            for word in [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
        ]

    def changes(self, build: Build) -> dict[str, object]:
        """The keys under `build` that differ."""
        changed: dict[str, object] = {"prebuild": True} if self.prebuild else {}
        refs = {"vllm": (self.vllm_repo, self.vllm_ref), "flashinfer": ("", self.flashinfer_ref)}
        for project, (repository, ref) in refs.items():
            if repository or ref:
                pin = getattr(build, project)
                kept = pin.model_dump() if isinstance(pin, Origin) and pin.git else {}
                git = repository or kept.get("git") or UPSTREAM[project]
                changed[project] = kept | {"git": git, "ref": ref}
        added = {"vllm": self.apply_vllm_pr, "flashinfer": self.apply_flashinfer_pr}
        own = build.model_dump()["pull_requests"]
        if any(added.values()):
            changed["pull_requests"] = {
                project: numbers
                for project, given in added.items()
                if (numbers := [*own.get(project, ()), *given])
            }
        if self.gpu_arch:
            # As torch's arch list spells it.
            changed["arch"] = re.sub(r"^(?:sm_?)?12\.?(\d[af])$", r"sm_12\1", self.gpu_arch)
        return changed

    def applied_to(self, build: Build) -> Build:
        try:
            return Build.model_validate(build.model_dump() | self.changes(build))
        except ValidationError as failure:
            error = failure.errors()[0]
            raise UsageError(error["msg"], error["ctx"]["suggestion"]) from None


NO_FLAGS = Flags()
