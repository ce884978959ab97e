"""The models on the nodes' disks, and removing one from all nodes or from none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sparkbuild import terminal
from sparkbuild.cluster.connection import Node, NodeLostError, connected, results
from sparkbuild.errors import PrerequisiteError, UsageError, did_you_mean
from sparkbuild.launch.discovery import hosts_to_search
from sparkbuild.node import model_store
from sparkbuild.node.model_store import Removal
lazy from sparkbuild.launch.assets import ownership_repair


@dataclass(frozen=True)
class Stores:
    names: dict[Node, list[str]]  # The models of each node that answered.
    unreachable: list[str]


@dataclass(frozen=True)
class Planned:
    name: str
    node: Node
    removal: Removal


@contextmanager
def reached(named: Sequence[str]) -> Iterator[Stores]:
    with connected(list(dict.fromkeys(hosts_to_search(named)))) as nodes:
        # A remembered cluster may have this machine under its own name.
        here = next((node for node in nodes if node.local), None)
        distinct = [node for node in nodes if node is here or not node.local]
        answers = {node: node.call(model_store.names) for node in distinct}
        stores = Stores({}, [])
        for node, answer in answers.items():
            try:
                stores.names[node] = answer.result()
            except NodeLostError as error:
                if len(stores.unreachable) + 1 == len(distinct):
                    raise
                terminal.notice(f"{error}. {error.remedy}")
                stores.unreachable.append(node.host)
        yield stores


def _refuse_obstacles(planned: Planned) -> None:
    removal = planned.removal
    where = f"{planned.name} on {planned.node.host}"
    if removal["used_by"]:
        raise PrerequisiteError(
            f"{where} is in use by {terminal.some(removal['used_by'])}",
            "Nothing was removed. Stop that first; 'sparkbuild stop NAME' stops one of ours.",
        )
    if removal["linked_from"]:
        raise PrerequisiteError(
            f"{where} holds files that {terminal.some(removal['linked_from'])} links to",
            "Nothing was removed. Remove that first, or give it copies in place of its links.",
        )
    if removal["unwritable"]:
        raise PrerequisiteError(
            f"you may not remove {where}", ownership_repair(removal["unwritable"])
        )


def plan_removals(names: Sequence[str], stores: Stores) -> list[Planned]:
    """It raises unless every one of them can go, from every node that has it."""
    known = {name for its_names in stores.names.values() for name in its_names}
    asked = []
    for name in dict.fromkeys(names):
        if name not in known:
            hosts = ", ".join(node.host for node in stores.names)
            hint = did_you_mean(name, known, "'sparkbuild models' lists them.")
            raise UsageError(f"there is no model named {name!r} on {hosts}", hint)
        asked += [(name, node) for node in stores.names]
    removals = results(node.call(model_store.plan_removal, name) for name, node in asked)
    plans = [
        Planned(name, node, removal)
        for (name, node), removal in zip(asked, removals, strict=True)
        if removal
    ]
    for planned in plans:
        _refuse_obstacles(planned)
    return plans


def remove(plans: Sequence[Planned]) -> None:
    """One by one: two models may share a file, which goes with the last of them."""
    for planned in plans:
        planned.node.call(model_store.remove, planned.name).result()
