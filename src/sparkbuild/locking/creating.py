"""Putting a lock together: wheels, sources, the base's digest and vLLM's own interface."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sparkbuild import terminal
from sparkbuild.engine import Engine
from sparkbuild.errors import UsageError
from sparkbuild.image import buildkit, disk
from sparkbuild.image.plan import PLATFORMS, make_plan
from sparkbuild.locking.resolving import Resolver, refuse_known_faults
from sparkbuild.locking.sources import carrier_of, cutlass_source, vllm_source
from sparkbuild.network import Network, read_network
from sparkbuild.recipe.loader import Recipe
from sparkbuild.recipe.lockfile import FORMAT, Interface, Lock, Sources
from sparkbuild.recipe.model import Pins


def refuse_impossible(pins: Pins) -> None:
    refuse_known_faults(pins.packages)
    carrier_of(pins.cutlass)
    for package, key in {"vllm": "vllm", "flashinfer-python": "flashinfer"}.items():
        if package in pins.packages:
            raise UsageError(f"build.packages cannot pin {package}", f"Set build.{key} instead.")


def _ask_vllm(
    recipe: Recipe, draft: Lock, engine: Engine, network: Network, network_mode: str | None
) -> Interface:
    terminal.notice(f"Installing vLLM {draft.pins.vllm} in the engine, to ask it for its flags")
    # Natively: the flags are the same everywhere, and emulation takes minutes to list them.
    plan = make_plan(recipe, f"linux/{engine.architecture}", draft_lock=draft)
    with buildkit.one_at_a_time(), TemporaryDirectory() as folder:
        disk.check_disk(plan, engine)
        base = buildkit.find_base(plan, engine)
        buildkit.run(
            plan, engine, base, network, network_mode, [f"--output=type=local,dest={folder}"]
        )
        return Interface.model_validate_json(Path(folder, "interface.json").read_bytes())


def create_lock(
    recipe: Recipe, previous: Lock | None, upgrade: bool, engine: Engine, network_mode: str | None
) -> Lock:
    """Unless `upgrade`, whatever the new pins allow stays as it is in `previous`."""
    pins, network = recipe.settings.build.pins, read_network()
    kept = None if upgrade else previous
    preferred = [*kept.tools["arm64"], *kept.wheels["arm64"]] if kept else []
    resolver = Resolver(network, {wheel.name: wheel.version for wheel in preferred})
    terminal.notice(f"Resolving vLLM {pins.vllm} for {' and '.join(PLATFORMS)}")
    digest = kept.base_digest if kept and kept.pins.base == pins.base else None
    draft = Lock(
        format=FORMAT,
        pins=pins,
        base_digest=digest or engine.registry_digest(pins.base),
        wheels={name: resolver.image(pins, name) for name in PLATFORMS.values()},
        tools={name: resolver.tools(name) for name in PLATFORMS.values()},
        sources=Sources(
            vllm=vllm_source(pins.vllm, network), cutlass=cutlass_source(pins.cutlass, network)
        ),
        vllm=Interface(flags={}, variables=[]),
    )
    if draft.base_digest is None:
        terminal.notice(f"No registry gave a digest for {pins.base}, so the lock records none.")
    if previous and previous.wheel("vllm", "arm64").sha256 == draft.wheel("vllm", "arm64").sha256:
        interface = previous.vllm
    else:
        interface = _ask_vllm(recipe, draft, engine, network, network_mode)
    return draft.model_copy(update={"vllm": interface})
