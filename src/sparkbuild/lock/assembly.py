"""Putting a lock together: wheels, sources, the base's digest and vLLM's own interface."""

from sparkbuild import paths, terminal
from sparkbuild.engine import Engine
from sparkbuild.errors import UsageError
from sparkbuild.formats.patchfile import ALL_EXTERNALS
from sparkbuild.image import buildkit, disk, turns, verdicts
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import PLATFORMS, make_plan
from sparkbuild.lock.forks import lock_tree
from sparkbuild.lock.git_packages import lock_git_packages
from sparkbuild.lock.resolver import Resolver, refuse_known_faults
from sparkbuild.lock.upstream_files import carrier_of, cutlass_source, vllm_source
from sparkbuild.network import Network, read_network
from sparkbuild.recipe.lockfile import PACKAGES, Interface, Lock, PullRequest, Sources, Tree
from sparkbuild.recipe.model import Pins
from sparkbuild.recipe.origins import PROJECTS, UPSTREAM, Origin, Project, pull_request_from
from sparkbuild.recipe.packages import read_packages
from sparkbuild.recipe.whole import Recipe
from sparkbuild.sources import git
from sparkbuild.sources.pull_requests import lock_pull_request


def refuse_impossible(pins: Pins) -> None:
    """What needs no network to be found out."""
    packages = read_packages(pins.packages)
    refuse_known_faults({name: each.release for name, each in packages.items() if each.release})
    if isinstance(pins.cutlass, str):
        carrier_of(pins.cutlass)
    for key, name in PACKAGES.items():
        package = packages.get(name)
        if package is None:
            continue
        if package.release or package.range or package.git:
            remedy = f"""Set build.{key} instead. For its extras, write '{name}[EXTRA]: "*"'."""
            raise UsageError(f"build.packages cannot pin {name}", remedy)
        if isinstance(getattr(pins, key), Origin):
            message = f"{name} is not a release here, so its extras are not known"
            raise UsageError(message, "Name their packages under build.packages.")


def _ask_vllm(
    recipe: Recipe, draft: Lock, engine: Engine, network: Network, building: BuildOptions
) -> Interface:
    terminal.notice(f"Installing vLLM {draft.pins.vllm} in the engine, to ask it for its flags")
    # Natively: the flags are the same everywhere, and emulation takes minutes to list them.
    plan = make_plan(recipe, f"linux/{engine.architecture}", draft_lock=draft)
    verdicts.refuse_conflicts(verdicts.judge(plan, network))
    with buildkit.one_at_a_time(), paths.scratch() as folder:
        earlier_turns = turns.take(plan, engine) if disk.check_disk(plan, engine) else ()
        base = buildkit.find_base(plan, engine)
        output = [f"--output=type=local,dest={folder}"]
        buildkit.run(plan, engine, base, network, building, output, earlier_turns)
        return Interface.model_validate_json((folder / "interface.json").read_bytes())


def _trees(recipe: Recipe, previous: Lock, moving: bool, network: Network) -> dict[Project, Tree]:
    """With `moving`, every origin is read again, although the recipe names it as before."""
    trees = {}
    for project in PROJECTS:
        origin = getattr(recipe.settings.build, project)
        if not isinstance(origin, Origin):
            continue
        same_origin = origin == getattr(previous.pins, project)
        # A folder can have been edited at any time.
        if same_origin and not moving and not origin.path:
            trees[project] = previous.trees[project]
        else:
            folder = recipe.origin_folder(project)
            usual = previous.version_of(project)
            trees[project] = lock_tree(project, origin, folder, usual, network)
    return trees


def _repository_of(project: Project, recipe: Recipe) -> str:
    """Where a pull request is that the recipe gives only by its number."""
    pin = getattr(recipe.settings.build, project)
    if isinstance(pin, Origin) and pin.git:
        return git.located(pin.git, recipe.origin_folder(project))
    return UPSTREAM[project]


def _pull_requests(
    recipe: Recipe, previous: Lock, moving: bool, trees: dict[Project, Tree]
) -> list[PullRequest]:
    build = recipe.settings.build
    locked = []
    for project, requests in sorted(build.pull_requests.items()):
        known = {}
        if not moving and getattr(build, project) == getattr(previous.pins, project):
            known = {each.given: each for each in previous.pull_requests if each.project == project}
        usual_address = _repository_of(project, recipe)
        pinned = trees[project].commit if project in trees else ""
        for given in requests:
            named, number = pull_request_from(given)
            folder = recipe.folder_of("build", "pull_requests", project)
            address = git.located(named, folder) if named else usual_address
            request = known.get(given) or lock_pull_request(project, given, address, number, pinned)
            locked.append(request)
    return locked


def _wheel_inputs(pins: Pins, trees: dict[Project, Tree]) -> object:
    """All that decides the wheels."""
    projects = []
    for project in PACKAGES:
        if project in trees:
            projects.append((trees[project].version, trees[project].requirements))
        else:
            projects.append(getattr(pins, project))
    return projects, pins.cuda, pins.packages


def _interface_inputs(lock: Lock) -> object:
    """All that decides vLLM's interface."""
    asked = ("vllm", "transformers")  # vLLM falls back on Transformers' architectures.
    hashes = [wheel.sha256 for wheel in lock.wheels["arm64"] if wheel.name in asked]
    hashes += [each.commit for name, each in lock.git_packages.items() if name in asked]
    tree_hash = lock.trees["vllm"].parts["vllm"] if "vllm" in lock.trees else None
    changes = [each.python_changes() for each in lock.pull_requests if each.project == "vllm"]
    return hashes, tree_hash, [diffs for diffs in changes if diffs]


def _sources(
    pins: Pins, trees: dict[Project, Tree], previous: Lock, upgrade: bool, network: Network
) -> Sources:
    release = trees["vllm"].version if "vllm" in trees else str(pins.vllm)
    vllm = previous.sources.vllm
    if upgrade or vllm.version != release:
        vllm = vllm_source(release, network)
    cutlass = previous.sources.cutlass
    if upgrade or previous.pins.cutlass != pins.cutlass:
        cutlass = None if "cutlass" in trees else cutlass_source(str(pins.cutlass), network)
    return Sources(vllm=vllm, cutlass=cutlass)


def _base_digest(
    base: str, previous: Lock, upgrade: bool, for_flags: bool, engine: Engine
) -> str | None:
    if base == previous.pins.base and not upgrade:
        if previous.base_digest:
            return previous.base_digest
        # Flags change nothing else, so that their image shares its layers with the recipe's own.
        if for_flags:
            return None
    digest = engine.registry_digest(base)
    if not digest:
        terminal.notice(f"No registry gave a digest for {base}, so the lock records none.")
    return digest


def _rebuilding_externals(tree: Tree, lock: Lock, network: Network) -> Tree:
    """The release's libraries are of no use beside another torch."""
    released = verdicts.sdist_files(lock.sources.vllm, ("requirements/cuda.txt",), network)
    torch = f"torch=={lock.wheel('torch', 'arm64').version}".encode()
    if torch in released["requirements/cuda.txt"].split():
        return tree
    return tree.model_copy(update={"externals": [ALL_EXTERNALS], "unchanged": []})


def _format(interface: Interface, has_other_sources: bool) -> int:
    if interface.values or interface.architectures:
        return 3
    return 2 if has_other_sources else 1


def create_lock(
    recipe: Recipe,
    previous: Lock,
    upgrade: bool,
    engine: Engine,
    building: BuildOptions,
    for_flags: bool = False,
) -> Lock:
    """Unless `upgrade`, whatever the new pins allow stays as it is in `previous`.

    A lock `for_flags` is for sources that the command line names. It follows their refs.
    """
    pins = recipe.settings.build.pins
    network = read_network()
    moving = upgrade or for_flags
    trees = _trees(recipe, previous, moving, network)
    requests = _pull_requests(recipe, previous, moving, trees)

    digest = _base_digest(pins.base, previous, upgrade, for_flags, engine)
    so_far = {"pins": pins, "trees": trees, "pull_requests": requests, "base_digest": digest}
    from_git = lock_git_packages(
        recipe, previous, previous.model_copy(update=so_far), upgrade, engine, network, building
    )

    wheels = previous.wheels
    tools = previous.tools
    if upgrade or _wheel_inputs(pins, trees) != _wheel_inputs(previous.pins, previous.trees):
        resolver = Resolver(network, None if upgrade else previous)
        terminal.notice(f"Resolving vLLM {pins.vllm} for {' and '.join(PLATFORMS)}")
        wheels = {name: resolver.image(pins, trees, name, from_git) for name in PLATFORMS.values()}
        if upgrade:  # No pin bears on them, and a new tool would rerun every download.
            tools = {name: resolver.tools(name) for name in PLATFORMS.values()}

    sources = _sources(pins, trees, previous, upgrade, network)
    draft = Lock(
        format=_format(previous.vllm, bool(trees or requests)),
        pins=pins,
        base_digest=digest,
        wheels=wheels,
        tools=tools,
        sources=sources,
        trees=trees,
        pull_requests=requests,
        git_packages=from_git,
        vllm=previous.vllm,
    )
    if "vllm" in trees:
        draft.trees["vllm"] = _rebuilding_externals(trees["vllm"], draft, network)
    # A build does not wait for an older lock's values, which nobody would keep.
    knows_enough = for_flags or previous.vllm.values
    if knows_enough and _interface_inputs(draft) == _interface_inputs(previous):
        return draft
    interface = _ask_vllm(recipe, draft, engine, network, building)
    number = _format(interface, bool(trees or requests))
    return draft.model_copy(update={"vllm": interface, "format": number})
