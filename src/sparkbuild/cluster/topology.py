"""From each node's interfaces to the links that the cluster will use. Nothing here acts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv4Network
from itertools import combinations

from sparkbuild.errors import PrerequisiteError
from sparkbuild.node.links import Interface

Interfaces = Mapping[str, Sequence[Interface]]  # By host.
Subnet = dict[str, tuple[Interface, str]]  # By host: its interface and address there.


@dataclass(frozen=True)
class Link:
    """How one node takes part."""

    interface: str
    address: str
    rdma: tuple[str, ...] = ()
    mesh: bool = False


LOOPBACK = Link("lo", "127.0.0.1")


def _subnets(interfaces: Interfaces) -> list[Subnet]:
    """Those that join nodes, the best first."""
    found: dict[IPv4Network, Subnet] = {}
    for host, own in interfaces.items():
        for interface in own:
            for address in map(IPv4Interface, interface["addresses"]):
                found.setdefault(address.network, {}).setdefault(host, (interface, str(address.ip)))

    def joins(subnet: Subnet) -> bool:
        # Every machine's docker0 has the same address, and leads nowhere.
        return len({address for _, address in subnet.values()}) == len(subnet) > 1

    def rank(subnet: Subnet) -> tuple[bool, bool, list[str]]:
        names = [interface["name"] for interface, _ in subnet.values()]
        wireless = any(name.startswith("wl") for name in names)
        return not _is_fast(subnet), wireless, [name.swapcase() for name in names]

    return sorted(filter(joins, found.values()), key=rank)


def _is_fast(subnet: Subnet) -> bool:
    return all(interface["rdma"] for interface, _ in subnet.values())


def fast_addresses(interfaces: Interfaces, source: str, target: str) -> list[str]:
    """The target's addresses on the RoCE links that it shares with the source."""
    pair = {host: interfaces[host] for host in (source, target)}
    return [subnet[target][1] for subnet in _subnets(pair) if _is_fast(subnet)]


def _port(interface: Interface) -> str:
    """Twins such as enp1s0f0np0 and enP2p1s0f0np0 are one socket."""
    return "".join(re.findall(r"np\d+$", interface["name"]))


def _networks(interface: Interface) -> set[IPv4Network]:
    return {IPv4Interface(address).network for address in interface["addresses"]}


def _rdma(host: str, interfaces: Interfaces, fast: list[Subnet]) -> tuple[str, ...]:
    """The devices that lead to another of these nodes, and their twins."""
    used = [subnet[host][0] for subnet in fast if host in subnet]
    ports, networks = set(map(_port, used)), set().union(*map(_networks, used))
    # A twin with an address that no other node can reach would hang NCCL.
    twins = [i for i in interfaces[host] if _port(i) in ports and _networks(i) <= networks]
    return tuple(dict.fromkeys(i["rdma"] for i in [*used, *twins] if i["rdma"]))


def _require_equal_mtus(subnets: list[Subnet]) -> None:
    for subnet in subnets:
        if len({interface["mtu"] for interface, _ in subnet.values()}) > 1:
            each = (f"{i['mtu']} on {host} ({i['name']})" for host, (i, _) in subnet.items())
            raise PrerequisiteError(
                f"the MTUs differ, which hangs the handshake: {', '.join(each)}",
                "Give them one MTU in netplan, or for now with 'sudo ip link set NAME mtu 9000'.",
            )


def plan_links(
    interfaces: Interfaces, ethernet: str | None, rdma: Sequence[str]
) -> dict[str, Link]:
    # Where twins share a subnet, the first one speaks for it.
    interfaces = {
        host: sorted(own, key=lambda i: i["name"] != ethernet) for host, own in interfaces.items()
    }
    subnets = _subnets(interfaces)
    common = [subnet for subnet in subnets if len(subnet) == len(interfaces)]
    if ethernet:
        common = [s for s in common if any(i["name"] == ethernet for i, _ in s.values())]
    if not common:
        live = "; ".join(
            f"{host} has "
            + (", ".join(f"{i['name']} {a}" for i in own for a in i["addresses"]) or "none")
            for host, own in interfaces.items()
        )
        where = f" on {ethernet}" if ethernet else ""
        remedy = "Check the cables, and give the linked ports addresses in one subnet."
        raise PrerequisiteError(f"the nodes share no live IPv4 subnet{where}: {live}", remedy)
    fast = [subnet for subnet in subnets if _is_fast(subnet)]
    if not all(any({*pair} <= {*s} for s in fast) for pair in combinations(interfaces, 2)):
        fast = []  # RoCE is not routed, and NCCL would hang on the pair that has no link.
    switched = [subnet for subnet in fast if len(subnet) == len(interfaces)]
    _require_equal_mtus([common[0], *(switched or fast)])
    links = {}
    for host, (interface, address) in common[0].items():
        active = [i["rdma"] for i in interfaces[host] if i["rdma"]]
        if missing := [device for device in rdma if device not in active]:
            remedy = f"Its active ones are {', '.join(active) or 'none'}; or leave --ib-if out."
            raise PrerequisiteError(f"{host} has no active RoCE device {missing[0]}", remedy)
        devices = tuple(rdma) or _rdma(host, interfaces, switched or fast)
        links[host] = Link(interface["name"], address, devices, bool(fast and not switched))
    return links
