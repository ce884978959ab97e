"""One comparison, from its entrants to its results, going on from any that was interrupted."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from sparkbuild import paths, terminal
from sparkbuild.bench import benchy, precision, results, rounds
from sparkbuild.bench.contenders import Entrant
from sparkbuild.bench.results import Results, Workload
from sparkbuild.errors import UsageError
from sparkbuild.image.options import BuildOptions
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.options import Options


def home() -> Path:
    return paths.state() / "bench"


def new_folder(output: Path | None, suffix: str = "") -> Path:
    if output and not paths.is_unused(output):
        raise UsageError(f"{output} holds other files", "Name a new folder.")
    return output or home() / f"{datetime.now():%Y%m%d-%H%M%S}{suffix}"


def _resumed(fresh: Results, output: Path | None) -> tuple[Results, Path]:
    folders = [output] if output else sorted(home().glob("*"), reverse=True)
    for folder in folders:
        if not (folder / results.FILE).exists():
            continue
        earlier = results.read(folder)
        if fresh.continues(earlier) and (output or not earlier.finished):
            terminal.notice(f"Rounds that are in {folder} already: {len(earlier.rounds)}.")
            earlier.precision = fresh.precision  # An earlier release did not record it.
            return earlier, folder
    return fresh, new_folder(output)


def _require_distinct(decided: Sequence[Deployment]) -> None:
    distinct = {json.dumps([each.settings, each.env]) for each in decided}
    if len(distinct) < len(decided):
        raise UsageError("the command line overrides the swept setting", "Leave that option out.")


@dataclass(frozen=True)
class Bench:
    """What all the servers of one command have in common."""

    options: Options
    workload: Workload
    building: BuildOptions
    text_file: Path | None
    offline: bool

    @cached_property
    def text(self) -> benchy.Text:
        """It may be downloaded, which a mistake in the settings should not wait for."""
        return benchy.choose_text(self.text_file, self.offline)

    def unmeasured(self, entrants: Sequence[Entrant], decided: Sequence[Deployment]) -> Results:
        return Results(
            started=datetime.now(UTC),
            tools={"sparkbuild": version("sparkbuild"), "llama-benchy": benchy.WHEEL["version"]},
            text=self.text.name,
            workload=self.workload,
            contenders=list(map(rounds.describe, entrants, decided, strict=True)),
            precision=precision.differences(decided),
        )

    def measure(
        self, entrants: Sequence[Entrant], output: Path | None, may_drop: bool = False
    ) -> tuple[Results, Path]:
        """With `may_drop`, a server that fails is left out, unless it is the first."""
        decided = rounds.deployments(entrants, self.options)
        if any(entrant.change for entrant in entrants):
            _require_distinct(decided)
        found, folder = _resumed(self.unmeasured(entrants, decided), output)
        by_label = {entrant.label: each for entrant, each in zip(entrants, decided, strict=True)}
        rounds.run(by_label, found, folder, self.text, self.building, may_drop)
        return found, folder
