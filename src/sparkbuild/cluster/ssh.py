"""The one module that writes ssh commands. The user's own ssh and its configuration do the rest."""

import getpass
import os
import re
import shlex
from collections.abc import Sequence

from sparkbuild import process
from sparkbuild.errors import UsageError
from sparkbuild.node.links import is_own_address

HERE = "localhost"
MOST_NODES = 64
PATIENCE_VARIABLE = "SPARKBUILD_NODE_TIMEOUT"
USER = r"\w[\w.@-]*"
NAME_OR_IPV4 = r"\w[\w.-]*"
IPV6 = r"[0-9a-f]*:[0-9a-f]*:[\w:.%]*"
HOST = rf"({USER}@)?({NAME_OR_IPV4}|{IPV6})"


def patience() -> int:
    """Seconds of silence after which either side takes the other for lost."""
    text = os.environ.get(PATIENCE_VARIABLE, "60")
    if not text.isdecimal() or int(text) < 3:
        raise UsageError(f"{PATIENCE_VARIABLE} cannot be {text}", "Give 3 or more seconds.")
    return int(text)


def parse_hosts(lists: Sequence[str]) -> list[str]:
    hosts = []
    for text in lists:
        hosts += re.findall(r"[^\s,]+", text)
    for host in hosts:
        if not re.fullmatch(HOST, host, re.ASCII):
            remedy = "Write [user@]name or an address. A port belongs in ~/.ssh/config."
            raise UsageError(f"{host!r} is not a node's name", remedy)
        if hosts.count(host) > 1:
            raise UsageError(f"the node {host} is named twice", "Name each node once.")
        if len(hosts) > MOST_NODES:
            raise UsageError(f"over {MOST_NODES} nodes are named", "Name fewer.")
    if lists and not hosts:
        raise UsageError("the list of nodes is empty", "Write it as a,b.")
    return hosts


def _config(host: str) -> dict[str, str]:
    output = process.capture(["ssh", "-G", "-T", "--", host])[1]  # -G only prints the settings.
    config = {}
    for line in output.splitlines():
        name, _, value = line.partition(" ")
        config[name] = value
    return config


def address_of(host: str) -> str:
    """The name or address behind what may be an alias of the user's."""
    return _config(host).get("hostname", host.rpartition("@")[2])


def is_this_machine(host: str) -> bool:
    """Whether ssh would only lead back here, as this same user."""
    if host == HERE:
        return True
    config = _config(host)
    proxied = "proxyjump" in config or "proxycommand" in config
    direct = config.get("port") == "22" and not proxied
    return direct and config["user"] == getpass.getuser() and is_own_address(config["hostname"])


def _ssh(*options: str) -> list[str]:
    settings = {
        "BatchMode": "yes",  # Prompts from several nodes at once could not be answered.
        "ClearAllForwardings": "yes",
        "RemoteCommand": "none",
        "ConnectTimeout": min(patience(), 15),
        "ServerAliveInterval": patience() // 3,
        "ServerAliveCountMax": 3,
    }
    overrides = [f"-o{name}={value}" for name, value in settings.items()]
    return ["ssh", "-T", *overrides, *options]


def command(host: str, argv: Sequence[str]) -> list[str]:
    return _ssh("--", host, shlex.join(argv))


def tunnel(host: str, port: int) -> list[str]:
    """A command whose stdin leads to a port on the host's loopback, on a connection of its own."""
    return _ssh("-oControlPath=none", "-W", f"127.0.0.1:{port}", "--", host)


def remedy(host: str, errors: str) -> str:
    if "Host key verification failed" in errors:
        return f"Run 'ssh {host}' once, and check its host key."
    if "Permission denied" in errors:
        return f"Give it your key with 'ssh-copy-id {host}'."
    if "python3" in errors:
        return "Install Python 3.11 or newer there."
    return f"Check that 'ssh {host}' works, then try again."
