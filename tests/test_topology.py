import pytest

from sparkbuild.cluster.topology import fast_addresses, plan_links
from sparkbuild.errors import PrerequisiteError


def interface(name, address=None, rdma=None, mtu=9000):
    return {
        "name": name,
        "addresses": [f"{address}/24"] if address else [],
        "mtu": mtu,
        "rdma": rdma,
    }


def spark(number, *ports):
    usual = [interface("docker0", "172.17.0.1"), interface("wlP9s9", f"192.168.1.{number}")]
    return [*usual, interface("enP7s7", f"10.0.0.{number}"), *ports]


def ring():
    def ports(number, *cables):
        return [
            interface(f"enp1s0f{p}np{p}", f"10.{cable}.0.{number}", f"mlx5_{p}")
            for p, cable in enumerate(cables)
        ]

    return {
        "a": spark(1, *ports(1, 1, 3)),
        "b": spark(2, *ports(2, 2, 1)),
        "c": spark(3, *ports(3, 3, 2)),
    }


def test_a_twin_with_no_address_is_used_too():
    def node(number):
        twin, other = (
            interface("enP2p1s0f1np1", rdma="mlx5_3"),
            interface("enp1s0f0np0", rdma="mlx5_0"),
        )
        return spark(number, twin, other, interface("enp1s0f1np1", f"169.254.0.{number}", "mlx5_1"))

    link = plan_links({"a": node(1), "b": node(2)}, None, [])["b"]
    assert (link.interface, link.address, link.rdma) == (
        "enp1s0f1np1",
        "169.254.0.2",
        ("mlx5_1", "mlx5_3"),
    )


def test_twins_in_one_subnet_are_both_used_and_either_can_coordinate():
    def node(number):
        first = interface("enp1s0f0np0", f"192.168.100.{number}", "rocep1s0f0")
        return spark(
            number, first, interface("enP2p1s0f0np0", f"192.168.100.1{number}", "roceP2p1s0f0")
        )

    link = plan_links({"a": node(1), "b": node(2)}, "enP2p1s0f0np0", [])["b"]
    assert (link.address, len(link.rdma)) == ("192.168.100.12", 2)


def test_a_ring_coordinates_by_wire_and_copies_to_the_near_end():
    links = plan_links(ring(), None, [])
    assert {(link.interface, link.mesh, len(link.rdma)) for link in links.values()} == {
        ("enP7s7", True, 2)
    }
    assert [fast_addresses(ring(), source, "c") for source in "ab"] == [["10.3.0.3"], ["10.2.0.3"]]


def test_two_nodes_of_a_ring_are_a_pair():
    links = plan_links({host: ring()[host] for host in "ab"}, None, [])
    assert [(link.rdma, link.mesh) for link in links.values()] == [
        (("mlx5_0",), False),
        (("mlx5_1",), False),
    ]


def test_a_ring_with_a_cable_out_does_without_roce():
    nodes = ring()
    del nodes["a"][-1]
    assert not any(link.rdma for link in plan_links(nodes, None, []).values())


@pytest.mark.parametrize(
    ("ethernet", "rdma", "said"),
    [
        ("docker0", [], "no live IPv4 subnet on docker0"),
        (None, ["mlx5_9"], "no active RoCE device"),
    ],
)
def test_a_choice_that_cannot_work_is_named(ethernet, rdma, said):
    with pytest.raises(PrerequisiteError, match=said):
        plan_links(ring(), ethernet, rdma)
