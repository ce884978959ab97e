"""What a recipe may say. The JSON Schema comes from here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue
from pydantic.json_schema import WithJsonSchema
from pydantic_core import PydanticCustomError

from sparkbuild.errors import UsageError, did_you_mean
from sparkbuild.formats.module_names import ATTENTION, GENERATORS, MOE_PARTS, needed
from sparkbuild.recipe.origins import SHAPES, Origin, origin_from, pull_request_from
from sparkbuild.recipe.packages import read_packages, spelt_key, spelt_value

ARCHS = ("sm_120a", "sm_120f", "sm_121a", "sm_121f")
IMAGE_REFERENCE = (
    r"([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9]+([._/-]+[a-z0-9]+)*"
    r"(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?(@sha256:[0-9a-f]{64})?"
)


def mistake(message: str, suggestion: str) -> PydanticCustomError:
    return PydanticCustomError(
        "mistake", "{message}", {"message": message, "suggestion": suggestion}
    )


def _release(value: object) -> str:
    try:
        return str(Version(str(value)))
    except InvalidVersion:
        raise mistake(f"{value} is not a version", "Name one release, such as 1.2.3.") from None


@contextmanager
def _as_mistake() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise mistake(str(error), error.remedy) from None


def _pin(value: object) -> object:
    with _as_mistake():
        if isinstance(value, dict):
            return origin_from(value)
        if isinstance(value, str) and re.search(r"/|^(main|master|[0-9a-f]{8,})$", value):
            raise UsageError(f"{value} is not a version", SHAPES)
    return value if isinstance(value, Origin) else _release(value)


def _pull_requests(requests: dict[str, list[str]]) -> dict[str, list[str]]:
    """Each one once, however it is spelt, and no project that has none."""
    distinct = {}
    for project, entries in requests.items():
        with _as_mistake():
            by_identity = {pull_request_from(entry): entry for entry in entries}
        if by_identity:
            distinct[project] = list(by_identity.values())
    return distinct


def _arch(value: object) -> object:
    if value in ARCHS:
        return value
    if near := re.fullmatch(r"(?:sm_?)?12\.?([01])([af]?)", str(value).lower()):
        minor, suffix = near.groups()
        why = "is not how we spell it" if suffix else "has no suffix, and would compile to a trap"
        raise mistake(f"{value} {why}", f"Write sm_12{minor}{suffix or 'f'}.")
    raise mistake(f"{value} is not an SM12x arch", "A Spark is sm_121f; an RTX 5090 is sm_120f.")


def _module(name: str) -> str:
    if name in GENERATORS or name in MOE_PARTS or ATTENTION.fullmatch(name):
        return name
    known = [
        *GENERATORS,
        *MOE_PARTS,
        "attention-128",
        "attention-256-fp8",
        "attention-256-fp8-window",
    ]
    raise mistake(f"{name} is not a module that can be compiled ahead", did_you_mean(name, known))


def checked_reference(reference: str, option: str) -> str:
    if not re.fullmatch(IMAGE_REFERENCE, reference):
        raise UsageError(f"{option}: {reference!r} is not an image's name", "Write name:tag.")
    return reference


def _package_key(key: str) -> str:
    with _as_mistake():
        return spelt_key(key)


def _package_value(value: object) -> str:
    with _as_mistake():
        return spelt_value(value)


def _each_named_once(entries: dict[str, str]) -> dict[str, str]:
    with _as_mistake():
        read_packages(entries)
    return entries


def _matching(pattern: str, what: str, example: str) -> AfterValidator:
    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise mistake(f"{value} is not {what}", f"An example is {example}.")
        return value

    return AfterValidator(validate)


# An editor's YAML parser makes numbers and switches of what we read as text.
_ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})
Pin = Annotated[Annotated[str, _ANY_SCALAR] | Origin, BeforeValidator(_pin)]
Arch = Annotated[str, BeforeValidator(_arch), WithJsonSchema({"enum": list(ARCHS)})]
Module = Annotated[str, AfterValidator(_module)]
Cuda = Annotated[str, _matching(r"13\.\d+", "a CUDA 13 release", "13.0"), _ANY_SCALAR]
Reference = Annotated[str, _matching(IMAGE_REFERENCE, "an image's name", "debian:trixie-slim")]
Packages = Annotated[
    dict[
        Annotated[str, AfterValidator(_package_key)],
        Annotated[str, BeforeValidator(_package_value), _ANY_SCALAR],
    ],
    AfterValidator(_each_named_once),
]
ModelName = Annotated[
    str,
    _matching(
        r"\w[\w.-]*(/[\w.-]+)?|(/|\.\.?/).+", "a model's name or folder", "org/name or ./model"
    ),
]
Variable = Annotated[str, _matching(r"(?!\d)\w+", "a variable's name", "NCCL_DEBUG")]
MOUNT = r"[^:\0]+:/[^:\0]+(:r[ow])?"
Mount = Annotated[str, _matching(MOUNT, "a mount", "./adapters:/adapters:ro")]
Names = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
PullRequests = Annotated[Names, WithJsonSchema({"type": ["integer", "string", "array"]})]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Pins(Strict):
    """The keys that a lock answers for."""

    vllm: Pin = Field(description="vLLM's release, or its source: git and ref, url, or path")
    flashinfer: Pin = Field(description="FlashInfer's release, or its source")
    cutlass: Pin = Field(
        description="For our kernels: 4.9.0, 4.5.0, 4.4.2 without the K=64 patches, or a source"
    )
    cuda: Cuda = Field("13.0", description="The CUDA toolchain, in the build and in the image")
    base: Reference = Field("debian:trixie-slim", description="Any image that is Debian 13")
    packages: Packages = Field(
        {},
        description="Python packages to add or to hold against vLLM's wishes: "
        "NAME or NAME[EXTRA], with a release, a range or a git+ URL",
    )
    pull_requests: Annotated[
        dict[Literal["vllm", "flashinfer"], PullRequests], AfterValidator(_pull_requests)
    ] = Field(
        {},
        description="Under vllm and flashinfer: numbers or REPOSITORY/pull/N, before the patches",
    )


class Build(Pins):
    arch: Arch = Field(
        "sm_121f",
        description="Or sm_120f, sm_121a, sm_120a. With no suffix the kernels would trap",
    )
    strategy: Literal["overlay", "source"] = Field(
        "overlay",
        description="overlay compiles only our kernels, and source vLLM's own libraries too",
    )
    revision: int = Field(0, ge=0, description="Raise it to take in Debian's updates")
    patches: list[str] = Field(
        [], description="Shipped patches by name, or files, after the inherited ones"
    )
    mods: list[str] = Field(
        [], description="Shipped mods by name, folders or zips, after the inherited ones"
    )
    moe_configs: list[str] = Field(
        [], description="Tuned Triton files, put in VLLM_TUNED_CONFIG_FOLDER"
    )
    modules: list[Module] = Field([], description="FlashInfer's, to compile before weights load")
    prebuild: bool = Field(False, description="Compile those into the image, not at a first launch")

    @property
    def baked(self) -> list[str]:
        return needed(self.modules) if self.prebuild else []

    @property
    def pins(self) -> Pins:
        return Pins.model_validate(self.model_dump(include=set(Pins.model_fields)))


class Expect(Strict):
    """The backends that vLLM must choose. A list allows any of its names."""

    moe: Names = Field([], description="The MoE backend, such as FLASHINFER_CUTLASS")
    dense: Names = Field(
        [], description="The linear kernel, such as FlashInferCutlassNvFp4LinearKernel"
    )
    attention: Names = Field([], description="The attention backend, such as FLASHINFER")


class Serve(Strict):
    args: dict[str, JsonValue] = Field(
        {},
        description="vLLM's flags, without dashes. A map is JSON; true and false are switches",
    )
    env: dict[Variable, Annotated[str, _ANY_SCALAR]] = Field(
        {}, description="The server's environment variables"
    )
    mounts: list[Mount] = Field([], description="SOURCE:TARGET or SOURCE:TARGET:ro, on each node")
    image: Reference | None = Field(
        None, description="Serve from this image, with build.mods on top"
    )
    expect: Expect = Field(
        default_factory=Expect, description="Backends without which a launch fails"
    )


class Settings(Strict):
    extends: str = Field(
        "", description="A shipped name, the name of a file beside this one, or a path"
    )
    description: str = Field("", description="One line, for `sparkbuild recipes`")
    imported: str = Field(
        "", description="Where it is from. Such a recipe needs consent for what could harm you"
    )
    model: ModelName = Field("", description="A Hugging Face model or a folder; a stack has none")
    build: Build
    serve: Serve = Field(default_factory=Serve)


def json_schema() -> dict[str, Any]:
    """For a single file, where any key may be inherited, or removed with null."""

    def nullable(schema: dict[str, Any]) -> dict[str, Any]:
        notes: dict[str, Any] = {
            key: schema.pop(key) for key in ("description", "default") if key in schema
        }
        schema.pop("title", None)
        if isinstance(schema.get("additionalProperties"), dict):
            schema["additionalProperties"] = nullable(schema["additionalProperties"])
        return {**notes, "anyOf": [schema, {"type": "null"}]}

    schema = Settings.model_json_schema()
    sections = [schema["$defs"][name] for name in ("Build", "Serve", "Expect")]
    for model in (schema, *sections):
        model.pop("required", None)
        model["properties"] = {key: nullable(value) for key, value in model["properties"].items()}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **schema, "title": "sparkbuild recipe"}
