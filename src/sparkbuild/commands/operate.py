"""`status`, `logs` and `stop`."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sparkbuild import terminal
from sparkbuild.cluster import remembered
from sparkbuild.cluster.connection import results
from sparkbuild.errors import HostError, UsageError, VerificationError
from sparkbuild.node import containers
from sparkbuild.node.runtime.supervise import STOPPED
from sparkbuild.serving import kept_logs
from sparkbuild.serving.finding import Found, Search, search
from sparkbuild.serving.output_check import check_output
from sparkbuild.serving.server_log import ServerLog

LINES_FOR_STATUS = 2000


def _report_failures(found: Search) -> None:
    if not found.answered:
        raise next(iter(found.failures.values()))
    for error in found.failures.values():
        terminal.notice(f"{error}. {error.remedy}")


def _state(found: Found, failures: Sequence[str]) -> dict[str, Any]:
    logs = [ServerLog() for _ in found.members]
    node, head = found.members[0]
    health = node.call(containers.ask, head["id"], f"{found.details['url']}/health", timeout=5)
    times = results(
        node.stream(log.feed, containers.read_log, container["id"], False, LINES_FOR_STATUS)
        for (node, container), log in zip(found.members, logs, strict=True)
    )
    ended = [
        (finished, node.host, log)
        for (node, container), log, finished in zip(found.members, logs, times, strict=True)
        if log.ended or container["state"] in containers.OVER
    ]
    if crashed := [each for each in ended if each[2].ended != STOPPED]:
        _, host, log = min(crashed, key=lambda each: each[0])
        cause, remedy = log.cause()
        return {"state": "crashed", "cause": f"{host}: {cause}", "remedy": remedy}
    if ended:
        return {"state": "stopped", "cause": f"{ended[0][1]}: it was stopped with docker"}
    if found.absent_hosts:
        causes = (
            f"{h} {'does not answer' if h in failures else 'has no container'}"
            for h in found.absent_hosts
        )
        return {"state": "incomplete", "cause": ", ".join(causes)}
    if health.result()[0] == 200:
        return {"state": "ready"}
    return (
        {"state": "unresponsive"}
        if logs[0].has_served
        else {"state": "starting", "phase": logs[0].phase}
    )


def _checked(found: Found) -> dict[str, str]:
    node, head = found.members[0]

    def ask(path: str, body: object) -> tuple[int, Any]:
        return node.call(containers.ask, head["id"], found.details["url"] + path, body).result()

    try:
        return {"output": check_output(ask)}
    except VerificationError as error:
        return {"state": "wrong", "cause": str(error), "remedy": error.remedy}


def status(name: str | None, nodes: Sequence[str], check: bool, as_json: bool) -> None:
    rows: list[dict[str, Any]] = []
    with search(nodes) as found:
        _report_failures(found)
        for each in found.deployments:
            if name in (None, each.name):
                row = {"name": each.name, **_state(each, [*found.failures])}
                row |= _checked(each) if check and row["state"] == "ready" else {}
                row |= {key: each.details[key] for key in ("recipe", "model", "url", "nodes")}
                rows.append(row | {"image": each.members[0][1]["image"]})
        if name and not rows:
            raise found.no_such(name)
    if as_json:
        terminal.result_json({"deployments": rows, "unreachable": [*found.failures]})
    elif rows:
        cells = [
            [r["name"], r.get("phase", r["state"]), r["url"], ",".join(r["nodes"]), r["model"]]
            for r in rows
        ]
        terminal.table(["Name", "State", "URL", "Nodes", "Model"], cells)
        for row in rows:
            if text := row.get("cause") or row.get("output"):
                terminal.result(f"{row['name']}: {text}\n{row.get('remedy', '')}".strip())
    else:
        terminal.result("Nothing is deployed.")
    bad = [row["name"] for row in rows if row["state"] != "ready"]
    if check and (bad or not rows):
        what = (
            f"{', '.join(bad)} did not pass the output check"
            if rows
            else "there is nothing to check"
        )
        raise VerificationError(what, "'sparkbuild logs' may say why.")


def _printer(host: str, several: bool, as_json: bool) -> Callable[[str], None]:
    if not as_json:
        return partial(terminal.log_text, prefix=f"{host} | " * several)
    return lambda text: terminal.log_text(
        "".join(json.dumps({"host": host, "line": line}) + "\n" for line in text.splitlines())
    )


def _print_kept(name: str | None, host: str | None, tail: int | None, as_json: bool) -> bool:
    files = {each: file for each, file in kept_logs.latest(name).items() if host in (None, each)}
    for each, file in files.items():
        terminal.notice(f"It is not deployed now; this is {file}.")
        with file.open(encoding="utf-8", newline="") as text:
            blocks = iter(lambda: text.readlines(1 << 20), [])
            for lines in blocks if tail is None else [deque(text, tail)]:
                _printer(each, len(files) > 1, as_json)("".join(lines))
    return bool(files)


def logs(
    name: str | None,
    nodes: Sequence[str],
    host: str | None,
    follow: bool,
    tail: int | None,
    as_json: bool,
) -> None:
    with search(nodes) as found:
        chosen = found.choose(name, "logs")
        if not chosen and _print_kept(name, host, tail, as_json):
            return
        _report_failures(found)
        if not chosen:
            raise (
                found.no_such(name)
                if name
                else UsageError("there are no logs", "Launch something first.")
            )
        members = [member for each in chosen for member in each.members]
        wanted = [
            (node, c)
            for node, c in members
            if host in (None, node.host, c["details"]["nodes"][c["details"]["rank"]])
        ]
        if not wanted:
            raise UsageError(
                f"it has no node {host}",
                f"Choose from {', '.join(node.host for node, _ in members)}.",
            )
        readers = (
            node.stream(
                _printer(node.host, len(wanted) > 1, as_json),
                containers.read_log,
                container["id"],
                follow,
                tail,
            )
            for node, container in wanted
        )
        if follow:
            results(readers)
        for reader in readers:  # One node's log after another's.
            reader.result()


def stop(name: str | None, everything: bool, nodes: Sequence[str], as_json: bool) -> None:
    if name and everything:
        raise UsageError("a name and --all contradict each other", "Give one of them.")
    with search(nodes) as found:
        _report_failures(found)
        chosen = found.deployments if everything else found.choose(name, "stop")
        if name and not chosen and not found.failures:
            raise found.no_such(name)
        for each in chosen:
            kept_logs.keep_and_remove(each.members)
    busy = {
        node.host for each in found.deployments if each not in chosen for node, _ in each.members
    }
    if not nodes:
        remembered.mark_idle([host for host in found.answered if host not in busy])
    missed = sorted({host for each in chosen for host in each.absent_hosts} & {*found.failures})
    if everything or not chosen:
        suspects = [*found.failures] if nodes else remembered.busy_hosts()
        missed = sorted({*missed, *(host for host in suspects if host in found.failures)})
    if as_json:
        terminal.result_json({"stopped": [each.name for each in chosen], "unreachable": missed})
    else:
        terminal.result(
            "\n".join(f"Stopped {each.name}" for each in chosen) or "Nothing was stopped."
        )
    if missed:
        remedy = "Run this again when that node answers."
        raise HostError(f"it may still be running on {', '.join(missed)}", remedy)
