"""What must hold on each node by itself, before anything starts."""

from collections import Counter
from collections.abc import Iterator

from packaging.version import Version

from sparkbuild.cluster.transfer import SPARE_BYTES, Peer
from sparkbuild.formats import layout
from sparkbuild.formats.drivers import DRIVERS
from sparkbuild.launch import assets, memory
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.survey import Survey
from sparkbuild.launch.verdict import Verdict, failed, note, ok, ok_if
from sparkbuild.node import labels
from sparkbuild.terminal import gibibytes, size

OLDEST_ENGINE = 23
MUCH_PAGE_CACHE = 8 * memory.GIB
MUCH_IN_USE = 2 * (memory.SPARK.total - memory.SPARK.available)  # Twice an idle Spark's.


def _engine(deployment: Deployment, peer: Peer) -> Iterator[Verdict]:
    engine = peer.facts["engine"]
    major = engine["version"].partition(".")[0]
    recent = not major.isdecimal() or int(major) >= OLDEST_ENGINE
    store = "containerd" if engine["containerd_store"] else "classic"
    found = f"Docker {engine['version']}, with the {store} image store"
    yield ok_if(recent, "engine", found, f"Install Docker {OLDEST_ENGINE} or newer.")

    if not engine["raises_limits"] and deployment.placement.size > 1:
        found = "the engine cannot lift the limit on locked memory, which RDMA needs"
        yield note("limits", found, "Use an engine that runs as root, on the machine itself.")

    image = peer.facts["image"]
    choice = deployment.image_choice
    platform = image["platform"] if image and choice.foreign else choice.platform
    # Another's image that is yet to be pulled has no platform that we know.
    if engine["platform"] != platform and (image or choice.builds):
        found = f"it is {engine['platform']}, and the image is for {platform}"
        fix = f"Pass --platform {engine['platform']}, or name Sparks with --nodes."
        yield failed("platform", found, fix)

    if engine["nvidia"]:
        yield ok("runtime", "NVIDIA's is installed")
    else:
        fix = "Install nvidia-container-toolkit, and restart Docker."
        yield failed("runtime", "NVIDIA's container toolkit is missing", fix)


def _driver(driver: str, cuda: str | None) -> Verdict:
    if cuda is None:
        return note("driver", f"{driver}; the image does not say what it needs")
    release = Version(cuda).release[:2]
    # For a CUDA that is newer than our table, its last entry is the least that can be needed.
    floor = max((least for known, least in DRIVERS.items() if known <= release), default=0)
    major = int(driver.partition(".")[0])
    found = f"{driver}, and the image needs {floor or 'any'} or newer for CUDA {cuda}"
    fix = "Use a stack with an older vLLM or CUDA, such as vllm-0.34."
    return ok_if(major >= floor, "driver", found, fix)


def _is_built_for(capability: str, arch: str) -> bool:
    digits = capability.replace(".", "")
    return digits.isdecimal() and int(digits) in layout.capabilities(arch)


def _gpu(deployment: Deployment, peer: Peer, cuda: str | None) -> Iterator[Verdict]:
    if not peer.facts["gpus"]:
        fix = "Install NVIDIA's driver, or reboot if it was just updated."
        yield failed("gpu", "nvidia-smi shows no GPU", fix)
        return
    gpu = peer.facts["gpus"][0]
    arch = deployment.recipe.settings.build.arch
    found = f"{gpu['name']}, capability {gpu['capability']}"
    if deployment.foreign_image or _is_built_for(gpu["capability"], arch):
        yield ok("gpu", found)
    else:
        fix = "A Spark needs build.arch sm_121f, and an RTX 5090 or PRO 6000 sm_120f."
        yield failed("gpu", f"{found}, and the image is for {arch}", fix)
    yield _driver(gpu["driver"], cuda)


def _running_names(peer: Peer) -> list[str]:
    return [container["deployment"] for container in labels.running(peer.facts["containers"])]


def _name(deployment: Deployment, peer: Peer) -> Iterator[Verdict]:
    if deployment.name in _running_names(peer):
        fix = f"Stop it with 'sparkbuild stop {deployment.name}', or give this one another --name."
        yield failed("name", f"{deployment.name} is running already", fix)


def _ports(deployment: Deployment, peer: Peer) -> Iterator[Verdict]:
    rank = deployment.hosts.index(peer.host)
    endpoint = deployment.endpoint
    # A server that is still starting has not opened its port yet.
    claimed: dict[int, str] = {}
    for container in labels.running(peer.facts["containers"]):
        for port in container["details"]["ports"]:
            claimed[port] = container["deployment"]

    for port in deployment.ports(rank):
        if port not in claimed and port not in peer.facts["taken_ports"]:
            yield ok("port", f"{port} is free")
            continue
        found = f"{port} is taken by {claimed[port]}" if port in claimed else f"{port} is taken"
        option = "--port" if port == endpoint.port else "--master-port"
        free = next(other for other in range(port + 1, port + 1000) if other not in claimed)
        yield failed("port", found, f"Pass, say, {option} {free}.")
    if rank == 0 and not peer.facts["has_address"]:
        fix = "Pass --host 0.0.0.0, or one of its own."
        yield failed("port", f"it has no address {endpoint.address}", fix)


def _mounts(peer: Peer) -> Iterator[Verdict]:
    for path in peer.facts["missing_paths"]:
        yield failed("mount", f"{path} does not exist", "Create it there, or remove the mount.")


def machine_of(peer: Peer) -> memory.Machine:
    gpus = peer.facts["gpus"]
    unified = not (gpus and gpus[0]["total"])  # A Spark's GPU reports no memory of its own.
    if unified:
        total = peer.facts["memory"]["total"]
        available = peer.facts["memory"]["available"]
    else:
        total = gpus[0]["total"] or 0
        available = gpus[0]["free"] or 0
    # A server of ours that is still loading has not taken its share yet.
    shares = [each["details"]["utilization"] for each in labels.running(peer.facts["containers"])]
    unclaimed = total * (1 - sum(shares))
    if unified:
        unclaimed -= memory.PROCESSES * len(shares)
    return memory.Machine(total, max(min(available, unclaimed), 0), unified)


def _lack_of_memory(
    obstacle: memory.Obstacle, ways: list[str], machine: memory.Machine, peer: Peer
) -> Verdict:
    found = obstacle.cause
    fix = memory.advice(ways)
    used = machine.total - machine.available
    if used > MUCH_IN_USE and obstacle.check != "parallel":
        ours = _running_names(peer)
        holders = f"{', '.join(ours)} and other processes" if ours else "other processes"
        found += f"; {holders} hold {gibibytes(used)}, which is not page cache"
        alternative = fix.replace("It fits", "Or it fits") if ways else ""
        fix = f"Stop what holds the memory. {alternative}"
    if obstacle.check == "load-peak":
        fix += " That peak is an estimate: --ignore load-peak leaves it to the watchdog."
    return failed(obstacle.check, found, fix.strip())


def _memory(deployment: Deployment, peer: Peer, survey: Survey) -> Iterator[Verdict]:
    if not survey.models:
        return
    machine = machine_of(peer)
    plan = deployment.memory_plan(survey.models, machine)
    if plan.obstacles:
        ways = deployment.ways_to_fit(survey.models, machine)
        for obstacle in plan.obstacles:
            yield _lack_of_memory(obstacle, ways, machine, peer)
        return
    found = f"vLLM takes {gibibytes(plan.budget)} of the {gibibytes(machine.available)} available"
    page_cache = peer.facts["memory"]["available"] - peer.facts["memory"]["free"]
    if machine.unified and page_cache > MUCH_PAGE_CACHE:
        found += f"; {gibibytes(page_cache)} of that is page cache, which gives way"
    yield ok("memory", found)


def disk_space(deployment: Deployment, peer: Peer, survey: Survey) -> Iterator[Verdict]:
    disks = peer.facts["disks"]
    blocked = set(survey.unwritable.get(peer, []))
    if not disks["cache"]["writable"]:  # Compiled kernels go there.
        blocked.add(disks["cache"]["existing"])
    if blocked:
        folders = sorted(blocked)
        found = f"you may not write in {', '.join(folders)}"
        yield failed("disk", found, assets.ownership_repair(folders))

    # By device, as the engine and the two caches may share one.
    needed: Counter[int] = Counter()
    image_bytes = survey.image_bytes.get(peer, 0)
    needed[disks["engine"]["device"]] += image_bytes
    for index in survey.sources:
        disk = disks["cache"] if deployment.assets[index].is_local else disks["hub"]
        needed[disk["device"]] += survey.asset_bytes.get((peer, index), 0)
    by_device = {disk["device"]: disk for disk in disks.values()}
    for device, disk in by_device.items():
        wanted = needed[device] + SPARE_BYTES
        found = f"{size(disk['free'])} is free in {disk['folder']}, and {size(wanted)} is needed"
        if image_bytes and device == disks["engine"]["device"]:
            found += f", {size(image_bytes)} of it for the image"
        fix = "Free some space, or move HF_HOME to a larger disk."
        yield ok_if(disk["free"] >= wanted, "disk", found, fix)


def examine(deployment: Deployment, peer: Peer, survey: Survey, cuda: str | None) -> list[Verdict]:
    """`cuda` is the newest CUDA release that the image's code needs of a driver."""
    return [
        *_engine(deployment, peer),
        *_gpu(deployment, peer, cuda),
        *_name(deployment, peer),
        *_ports(deployment, peer),
        *_mounts(peer),
        *_memory(deployment, peer, survey),
        *disk_space(deployment, peer, survey),
    ]
