"""`models`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option, Typer

from sparkbuild import terminal
from sparkbuild.cli.options import common, servers
from sparkbuild.errors import HostError, UsageError
lazy from sparkbuild.cluster.connection import results
lazy from sparkbuild.launch import stored_models
lazy from sparkbuild.node import model_store

app = Typer()


def _list(stores: stored_models.Stores, as_json: bool) -> None:
    answers = results(node.call(model_store.stored) for node in stores.names)
    by_host = {node.host: models for node, models in zip(stores.names, answers, strict=True)}
    listed = []
    rows = []
    for host, models in by_host.items():
        for model in sorted(models, key=lambda model: -model["bytes"]):
            listed.append({"node": host, **model})
            size = terminal.size(model["bytes"])
            weights = "whole" if model["whole"] else "incomplete"
            rows.append([host, model["name"], size, weights, ", ".join(model["used_by"])])
    if as_json:
        terminal.result_json({"models": listed, "unreachable": stores.unreachable})
        return
    if rows:
        terminal.table(["Node", "Model", "Size", "Weights", "Used by"], rows)
    for host, models in by_host.items():
        if not models:
            terminal.result(f"There is no model on {host}.")


def _remove(
    names: Sequence[str], stores: stored_models.Stores, dry_run: bool, as_json: bool
) -> None:
    plans = stored_models.plan_removals(names, stores)
    if not dry_run:
        stored_models.remove(plans)
    removed = []
    for planned in plans:
        freed = planned.removal["freed_bytes"]
        kept = planned.removal["kept_bytes"]
        host = planned.node.host
        removed.append(
            {"node": host, "name": planned.name, "freed_bytes": freed, "kept_bytes": kept}
        )
        verb = "Would remove" if dry_run else "Removed"
        line = f"{verb} {planned.name} from {host}: {terminal.size(freed)}."
        if kept:
            line += f" Another {terminal.size(kept)} stays, which it only linked to."
        if not as_json:
            terminal.result(line)
    if as_json:
        terminal.result_json({"removed": removed, "unreachable": stores.unreachable})
    if stores.unreachable and not dry_run:
        remedy = "Run this again when that node answers."
        raise HostError(f"there may still be a copy on {', '.join(stores.unreachable)}", remedy)


@app.command(
    rich_help_panel="Serving", epilog="Example: sparkbuild models --remove openai/gpt-oss-20b"
)
def models(
    remove: Annotated[
        tuple[str, ...],
        Option(
            "--remove",
            description="Remove this model, unless a server uses it; may be repeated.",
            metavar="MODEL",
        ),
    ] = (),
    nodes: servers.NodesToSearch = (),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """List the models on each node with their sizes, or remove one."""
    if dry_run and not remove:
        raise UsageError("--dry-run goes with --remove", "Name a model with --remove.")
    with stored_models.reached(nodes) as stores:
        if remove:
            _remove(remove, stores, dry_run, as_json)
        else:
            _list(stores, as_json)
