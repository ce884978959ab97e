"""What is to be served, where and how."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkbuild import terminal
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats import module_names
from sparkbuild.launch import context, memory
from sparkbuild.launch.arguments import Settings
from sparkbuild.launch.assets import Asset, hub_is_switched_off
from sparkbuild.launch.endpoint import Endpoint
from sparkbuild.launch.image_choice import ImageChoice
from sparkbuild.launch.output_check import DEFAULT_CHUNK
from sparkbuild.launch.placement import Placement
from sparkbuild.launch.rehearsal.result import Rehearsal
from sparkbuild.launch.shape import Model
from sparkbuild.recipe import catalog
from sparkbuild.recipe.architecture_check import Config, architecture_finding
from sparkbuild.recipe.pinned_vllm import PinnedVllm
from sparkbuild.recipe.serve_rules import NEEDS_THE_HUB, token_count
from sparkbuild.recipe.whole import Recipe


def may_use_the_hub(settings: Settings, env: Mapping[str, str]) -> bool:
    if hub_is_switched_off(env):
        return False
    if "HF_HUB_OFFLINE" in env:  # Set, and not to a yes: the user asks for the hub.
        return True
    return any(settings.get(flag) for flag in NEEDS_THE_HUB)


@dataclass(frozen=True)
class Policy:
    """How strict and how patient a launch is."""

    ignore: Sequence[str]  # The checks that may fail.
    ready_timeout: int  # Seconds.
    restart: bool  # After a reboot.


@dataclass(frozen=True)
class Deployment:
    name: str
    vllm: PinnedVllm
    image_choice: ImageChoice
    placement: Placement
    endpoint: Endpoint
    policy: Policy
    assets: list[Asset]  # The model first.
    settings: Settings  # vLLM's, without those that differ between nodes.
    env: dict[str, str]
    secrets: dict[str, str]  # Variables whose values are kept off every command line.
    mounts: list[str]
    typed: Collection[str] = ()  # The flags that come from the command line.
    cache: str = ""  # Sets its kernel caches apart from the image's usual ones.
    rehearsal: Rehearsal | None = None  # Only one in which vLLM accepted the settings.

    @property
    def recipe(self) -> Recipe:
        return self.image_choice.recipe

    @property
    def image(self) -> str:
        return self.image_choice.name

    @property
    def foreign_image(self) -> str | None:
        return self.image_choice.foreign

    @property
    def hosts(self) -> list[str]:
        return self.placement.hosts

    @property
    def modules(self) -> list[str]:
        """FlashInfer's, to be there before the server starts. Another's image has its own."""
        if "modules" in self.policy.ignore:
            return []
        if not self.image_choice.locked_version("flashinfer-python"):
            return []
        listed = set(self.recipe.settings.build.modules)
        if self.rehearsal is None:
            return module_names.needed(listed)
        # A shipped list is for its own model and flags. The user's own list always holds.
        is_ours = catalog.is_shipped(self.recipe.tree.nearest("build", "modules").file)
        if is_ours and not self.rehearsal.untried:
            return sorted(self.rehearsal.modules)
        return module_names.needed([*listed, *self.rehearsal.modules])

    @property
    def has_key(self) -> bool:
        return self.endpoint.exposed or "VLLM_API_KEY" in self.secrets

    @property
    def online(self) -> bool:
        """Whether the server itself may use the hub, and so the user's token."""
        return may_use_the_hub(self.settings, self.env)

    @property
    def chunk(self) -> int:
        """The most tokens that the server takes in one step."""
        default = self.rehearsal.chunk if self.rehearsal else DEFAULT_CHUNK
        return token_count(str(self.settings.get("max-num-batched-tokens"))) or default

    @property
    def url(self) -> str:
        scheme = "https" if "ssl-certfile" in self.settings else "http"
        address = self.endpoint.address
        host = f"[{address}]" if ":" in address else address
        return f"{scheme}://{host}:{self.endpoint.port}"

    def ports(self, rank: int) -> list[int]:
        """Those that must be free on the node of this rank."""
        if rank > 0:
            return []
        if self.placement.size == 1:
            return [self.endpoint.port]
        return [self.endpoint.port, self.endpoint.master_port]

    def context_refusal(self, model: Model) -> PrerequisiteError | None:
        longest = context.exceeded_limit(model, self.settings, self.env)
        if not longest:
            return None
        return PrerequisiteError(
            f"max-model-len is {self.settings['max-model-len']}, and the model takes at most "
            f"{longest} tokens",
            f"Pass --max-model-len {longest}. {context.OVERRIDE}=1 makes vLLM go beyond that, "
            "at the risk of wrong answers.",
        )

    def memory_plan(self, models: Sequence[Model], machine: memory.Machine) -> memory.MemoryPlan:
        return memory.plan_memory(models, self.settings, machine, self.rehearsal)

    def ways_to_fit(self, models: Sequence[Model], machine: memory.Machine) -> list[str]:
        return memory.suggest(models, self.settings, machine, self.rehearsal)

    def architecture_refusal(self, config: Config) -> PrerequisiteError | None:
        """What is only doubtful gets a notice."""
        if self.rehearsal:  # vLLM itself has built the model.
            return None
        finding = architecture_finding(config, self.settings, self.vllm)
        if finding and finding.certain:
            return PrerequisiteError(finding.message, finding.suggestion)
        if finding:
            terminal.notice(f"notice: {finding.message}. {finding.suggestion}")
        return None

    def sized_for(self, models: Sequence[Model], machine: memory.Machine) -> Deployment:
        share = memory.utilization(models, self.settings, machine, self.rehearsal)
        if share == float(self.settings["gpu-memory-utilization"]):
            return self
        return replace(self, settings=self.settings | {"gpu-memory-utilization": share})

    def prebuilt(self) -> Deployment:
        """The same, from the image that has the recipe's modules compiled into it."""
        choice = replace(self.image_choice, recipe=self.recipe.prebuilt())
        return replace(self, image_choice=choice)
