"""What a server's container says of itself. Deployments are found by these labels alone."""

from typing import NotRequired, TypedDict

LABEL = "sparkbuild.deployment"
DETAILS_LABEL = "sparkbuild.details"
OVER = ("created", "exited", "dead")  # The states in which a container holds nothing.


class Details(TypedDict):
    """What a container's label says of its deployment."""

    launch: str  # Two machines may each have a deployment of one name.
    recipe: str
    model: str
    url: str
    nodes: list[str]
    rank: int
    ports: list[int]
    utilization: float
    secrets: list[str]  # The variables' names.
    # Servers that release 0.1 started lack these.
    chunk: NotRequired[int]  # The most tokens in one step.
    assets: NotRequired[list[str]]  # The model, its drafts and its other files, as vLLM gets them.
    hosts: NotRequired[dict[str, str]]  # The nodes, by their address in the cluster.


class Container(TypedDict):
    id: str
    deployment: str
    image: str
    state: str
    details: Details


def running(containers: list[Container]) -> list[Container]:
    return [container for container in containers if container["state"] not in OVER]
