"""Which stages a build has, from the base to the finished image.

A stage with a COPY has a name that starts with sparkbuild-, because `prune` knows our build cache
by that: see cleanup.py.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sparkbuild.formats import layout
from sparkbuild.formats.patchfile import VLLM_SOURCE, Patch, trees_for
from sparkbuild.image import steps
from sparkbuild.image.contents import CONTENTS_LABEL, Contents
from sparkbuild.image.dockerfile import (
    Bind,
    Cache,
    CopyStep,
    Dockerfile,
    Instruction,
    Mount,
    RunStep,
    Setting,
    Stage,
    WriteStep,
)
from sparkbuild.recipe.lockfile import Architecture
from sparkbuild.recipe.model import Build

MOE_CONFIGS = "user/sparkbuild-moe-configs"  # In the context.

SYSTEM = "sparkbuild-system"  # The image's lowest stage.
PACKAGES = "sparkbuild-packages"  # The one that has all the wheels.
PATCHED = "sparkbuild-patched"  # The one that has all the patches and kernels.
GIT_REPORTS = "sparkbuild-git-reports"  # It holds NAME.json for each package from git.
COMPILER = "compiler-on-${BUILDARCH}"
LAYERS_FOR_KERNELS = ("toolchain", "cublas", "torch")

CCACHE = Cache("sparkbuild-ccache", "/ccache")
# Each build has new copies of the same compiler and sources. Without DEPEND, ccache would go by
# nvcc's preprocessor, which leaves out the code that is for the host alone.
CCACHE_PLACE = 'CCACHE_DIR=/ccache CCACHE_COMPILERCHECK="%compiler% --version"'
CCACHE_MODE = "CCACHE_DEPEND=1 CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime"
COMPILE_VARIABLES = "PYTHONPATH=/sparkbuild VLLM_CUTLASS_SRC_DIR=/cutlass"


@dataclass(frozen=True)
class Ingredients:
    """All that decides the stages. Paths are in the context."""

    build: Build
    target: Architecture
    other: Architecture  # The builder's, in a cross build.
    bases: Mapping[Architecture, str]
    lock_path: str
    layers: list[str]  # Those that have wheels, the lowest first.
    forks: Mapping[str, str]  # The SHA-256 of each part that differs from its release.
    git_packages: list[steps.GitBuild]
    patches: list[Patch]
    patch_files: list[str]
    kernel_files: list[str]
    externals: list[str]
    mods: list[str]
    recipe_json: str
    contents: Contents

    @property
    def from_source(self) -> bool:
        return self.build.strategy == "source"


def for_image(given: Ingredients) -> Dockerfile:
    # A new top of the image goes on the stage that was added last.
    stages = _up_to_packages(given)
    if given.build.baked:
        stages += _prebuilt_modules(given)
    if given.from_source:
        stages += _vllm_libraries(given, below=stages[-1].name)
    stages += _patched(given, below=stages[-1].name)
    stages += _with_records(given)
    stages += _mods(given.mods, drop_stale_modules=bool(given.build.baked))
    stages.append(_labelled(given, below=stages[-1].name))
    return _dockerfile(given, stages)


def for_interface(given: Ingredients) -> Dockerfile:
    """This makes no image, only a file in which vLLM describes its interface."""
    stages = _up_to_packages(given)
    stages += _git_reports(given)
    asking = [*_changes(given, ["vllm", "vllm-python"]), steps.ask_vllm()]
    stages.append(Stage("ask-vllm", PACKAGES, asking))
    answer = CopyStep("/interface.json", "/", stage="ask-vllm", link=False)
    stages.append(Stage("sparkbuild-interface", "scratch", [answer]))
    return _dockerfile(given, stages)


def for_derived_image(image: str, mods: Sequence[str], packages: Iterable[str]) -> Dockerfile:
    first_steps: list[Instruction] = [Setting("USER", ["0"])]
    for package in packages:
        first_steps.append(steps.install_requirements(steps.requirements_path(package)))
    stages = [Stage("sparkbuild-image", "${BASE}", first_steps)]
    stages += _mods(mods, drop_stale_modules=True)
    return Dockerfile("Thin layers on a finished image.", {"BASE": image}, stages)


def _dockerfile(given: Ingredients, stages: list[Stage]) -> Dockerfile:
    heading = (
        f"vLLM {given.build.vllm} for {given.build.arch} on linux/{given.target}, "
        "written by `sparkbuild render`. Edit the recipe, not this.\n"
        "Downloads and compilers run on the builder's own platform. "
        "BUILDARCH picks between stages\n"
        "named ...-amd64 and ...-arm64, and BuildKit skips the ones that it does not need."
    )
    arguments = {"BASE": given.bases[given.target], "CROSS_BASE": given.bases[given.other]}
    return Dockerfile(heading, arguments, stages)


def _up_to_packages(given: Ingredients) -> list[Stage]:
    stages = [*_foundations(given), *_system(given), *_wheels(given)]
    needs_cutlass = bool(given.kernel_files) or given.from_source
    if needs_cutlass or given.build.baked:
        stages += _compilers(given)
    if needs_cutlass:
        stages += _kernel_sources(given)
    if given.kernel_files:
        stages.append(_kernels(given))
    stages += _git_tools(given)
    stages += _packages(given)
    return stages


def _foundations(given: Ingredients) -> Iterator[Stage]:
    """The bases, and on the builder's own platform, Python, the lock's parts and our tools."""
    yield Stage(f"base-{given.target}", "${BASE}", platform=f"linux/{given.target}")
    yield Stage(f"base-{given.other}", "${CROSS_BASE}", platform=f"linux/{given.other}")

    # Triton is stripped with binutils, which the image's g++ would bring in anyway.
    install_python = steps.apt("install python3 python3-pip-whl ca-certificates binutils")
    yield Stage("python", "base-${BUILDARCH}", [install_python])

    lock = steps.files([given.lock_path])
    split = steps.module("split_lock", f"{given.lock_path} {steps.LOCKED}", mounts=lock)
    yield Stage("lock", "python", [split])

    python_path = Setting("ENV", ["PYTHONPATH=/sparkbuild:/opt/tools"])
    builder = Setting("ARG", ["BUILDARCH"])
    yield Stage("tools", "python", [builder, python_path, steps.install_tools()])


def _system(given: Ingredients) -> Iterator[Stage]:
    install = steps.install_system(given.build.revision)
    yield Stage(f"system-on-{given.target}", "python", [install], comment="Debian's packages.")

    if given.target == "arm64":
        yield Stage("native-apt", "python", [steps.gather_native_apt()])
        native_apt = [
            Bind("/sparkbuild/native", "/native", stage="native-apt"),
            Bind("/usr/lib64", "/lib64", stage="native-apt"),
            Bind("/usr/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", stage="native-apt"),
        ]
        cross_install = steps.install_system(given.build.revision, native_apt)
        yield Stage("system-on-amd64", "base-arm64", [cross_install])
    else:
        yield Stage("system-on-arm64", "base-amd64", [install])

    yield Stage("system", "system-on-${BUILDARCH}")


def _wheels(given: Ingredients) -> Iterator[Stage]:
    comment = (
        "Wheels, one stage for each layer. "
        "The kernel compile is the longest step, so the wheels that it\n"
        "needs come first. "
        "The other stages take turns, by mounting a constant file of the one before."
    )
    urgent = [layer for layer in given.layers if layer in LAYERS_FOR_KERNELS]
    others = [layer for layer in given.layers if layer not in LAYERS_FOR_KERNELS]
    previous = ""
    for layer in urgent + others:
        name = f"wheels-{layer}-{given.target}"
        install = steps.install_wheels(layer, given.target)
        if layer in others:
            install = replace(install, after=previous)
        yield Stage(name, "tools", [install], comment="" if previous else comment)
        previous = name

        finishing = []
        if layer == "triton":
            finishing.append(steps.strip_triton(given.target))
        finishing.append(steps.module("compile_bytecode"))
        yield Stage(f"bytecode-{layer}", name, finishing)


def _compilers(given: Ingredients) -> Iterator[Stage]:
    yield Stage(
        f"wheels-toolchain-{given.other}",
        "tools",
        [steps.install_wheels("toolchain", given.other)],
        comment="The compilers, for the builder's own platform.",
    )
    yield Stage("nvcc", "wheels-toolchain-${BUILDARCH}")
    yield Stage(f"compiler-on-{given.target}", f"system-on-{given.target}")
    cross_compiler = steps.apt(f"install git {steps.for_target('g++', given.target)}")
    yield Stage(f"compiler-on-{given.other}", "python", [cross_compiler])


def _kernel_sources(given: Ingredients) -> Iterator[Stage]:
    if VLLM_SOURCE in given.forks:
        keep_csrc = "mv /vllm/csrc /vllm-csrc"
        get_vllm = steps.unpack_fork(given.forks[VLLM_SOURCE], "/vllm", then=keep_csrc)
    else:
        get_vllm = steps.fetch("vllm", "/vllm-csrc")
    comment = "Our kernels, compiled against the patched CUTLASS."
    yield Stage("vllm-source", "tools", [get_vllm], comment)

    if "cutlass" in given.forks:
        get_cutlass = steps.unpack_fork(given.forks["cutlass"], "/cutlass")
    else:
        get_cutlass = steps.fetch("cutlass", "/cutlass")
    yield Stage("cutlass-source", "tools", [get_cutlass])

    stock = Bind("/cutlass", "/sparkbuild/cutlass", stage="cutlass-source")
    copy = RunStep([stock], [f"cp -R {stock.target} /cutlass"])
    patch = steps.apply_patches(given.patches, "cutlass", "/cutlass")
    yield Stage("cutlass-patched", COMPILER, [copy, patch])


def _kernels(given: Ingredients) -> Stage:
    mounts = [
        Bind("/cutlass", "/cutlass", stage="cutlass-patched"),
        Bind("/vllm-csrc", "/vllm-csrc", stage="vllm-source"),
        Bind("/usr/local", "/native", stage="nvcc"),
    ]
    for layer in LAYERS_FOR_KERNELS:
        wheels = f"wheels-{layer}-{given.target}"
        mounts.append(Bind("/usr/local", f"/target/{layer}", stage=wheels))
    compiling = steps.module(
        "compile_overlay",
        f"{given.target} {given.build.arch}",
        more_lines=[" ".join(given.kernel_files)],
        mounts=mounts + steps.files(given.kernel_files),
        beside=["stamp.h"],
    )
    variables = Setting("ENV", [COMPILE_VARIABLES])
    return Stage("kernels", COMPILER, [variables, *steps.in_ledger(compiling)])


def _tools_stage(package: steps.GitBuild) -> str:
    return f"tools-for-{package.name}"


def _git_tools(given: Ingredients) -> Iterator[Stage]:
    for package in given.git_packages:
        install = steps.install_git_tools(package.name, given.target)
        yield Stage(_tools_stage(package), "tools", [install])


def _git_reports(given: Ingredients) -> Iterator[Stage]:
    """A lock needs these before it has its wheels, so they are a target that uses none."""
    copies = []
    for package in given.git_packages:
        name = f"report-of-{package.name}"
        report = f"/{package.name}.json"
        describe = steps.run_git_package(f"describe {report}", package, _tools_stage(package))
        yield Stage(name, "python", [describe])
        copies.append(CopyStep(report, "/", stage=name, link=False))
    if copies:
        yield Stage(GIT_REPORTS, "scratch", copies)


def _packages(given: Ingredients) -> Iterator[Stage]:
    variables = [
        "CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:${PATH} "
        "LD_LIBRARY_PATH=/usr/local/cuda/lib64",
        # MAX_JOBS keeps compilers that start beside the loaded weights from taking the last memory.
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility MAX_JOBS=2",
        "PIP_BREAK_SYSTEM_PACKAGES=1 UV_BREAK_SYSTEM_PACKAGES=1 UV_SYSTEM_PYTHON=1",
        # USER and HOME stand in for a passwd entry, so that any uid works.
        "LANG=C.UTF-8 USER=sparkbuild HOME=/home/sparkbuild WORKSPACE_DIR=/workspace",
    ]
    comment = (
        "The image. "
        "Each of its stages is a point from which a published image's layers can be reused."
    )
    yield Stage(SYSTEM, "system", [Setting("ENV", variables)], comment)

    below = SYSTEM
    for layer in given.layers:
        is_last = layer == given.layers[-1] and not given.git_packages
        name = PACKAGES if is_last else f"{PACKAGES}-{layer}"
        yield Stage(name, below, [CopyStep("/usr/local", "/usr/local", stage=f"bytecode-{layer}")])
        below = name
    if given.git_packages:
        installs = [
            steps.run_git_package("install", package, _tools_stage(package))
            for package in given.git_packages
        ]
        yield Stage(PACKAGES, below, installs)


def _changes(given: Ingredients, trees: Iterable[str]) -> list[RunStep]:
    """What is done to these installed trees: first the forks, then the patches."""
    forks = []
    patches = []
    patchable = trees_for(given.build.strategy)
    for tree in trees:
        if tree in given.forks:
            forks.append(steps.lay_fork_over_release(tree, given.forks[tree]))
        if tree in patchable and any(patch.part(tree) for patch in given.patches):
            folder = layout.SITE / layout.INSTALLED_TREES[tree]
            patches.append(steps.apply_patches(given.patches, tree, folder))
    return forks + patches


def _prebuilt_modules(given: Ingredients) -> Iterator[Stage]:
    compiler = f"{layout.triplet(given.target)}-g++"
    variables = [
        f"CC={compiler} CXX={compiler} FLASHINFER_NVCC=/native/cuda/bin/nvcc",
        "FLASHINFER_NVCC_LAUNCHER=ccache FLASHINFER_CXX_LAUNCHER=ccache",
    ]
    capability = layout.capabilities(given.build.arch)[0]
    modules = " ".join(given.build.baked)
    describing = steps.module("prebuild", f"describe /work {capability} {modules}")
    yield Stage(
        "modules-described",
        PACKAGES,
        [
            *_changes(given, ["flashinfer", "flashinfer-cutlass"]),
            Setting("ENV", variables),
            *steps.in_ledger(describing),
        ],
        comment="FlashInfer's modules. "
        "It describes them on the target's platform, and the builder's own compiles.",
    )

    mounts: list[Mount] = [
        CCACHE,
        Bind("/usr/local", "/native", stage="nvcc"),
        Bind("/usr/local/lib", "/usr/local/lib", stage="modules-described"),
        Bind("/usr/local/cuda", "/usr/local/cuda", stage="modules-described"),
        Bind("/work", "/work", stage="modules-described", writable=True),
    ]
    compiling = steps.module("prebuild", "compile_described /work /modules", mounts=mounts)
    yield Stage(
        "modules",
        COMPILER,
        [
            steps.apt("install ccache ninja-build"),
            Setting("ENV", [f"CXX={compiler} {CCACHE_PLACE}", CCACHE_MODE]),
            *steps.in_ledger(compiling),
        ],
    )

    copy = CopyStep("/modules", str(layout.PREBUILT), stage="modules")
    yield Stage("sparkbuild-prebuilt", PACKAGES, [copy])


def _vllm_libraries(given: Ingredients, below: str) -> Iterator[Stage]:
    if VLLM_SOURCE in given.forks:
        get_vllm = steps.unpack_fork(given.forks[VLLM_SOURCE], "/vllm")
    else:
        get_vllm = steps.fetch("vllm-whole", "/vllm")
    comment = (
        "vLLM's own libraries, compiled where they will run. "
        "ccache outlives a failed or interrupted build."
    )
    yield Stage("vllm-whole", "tools", [get_vllm], comment)

    stock = CopyStep("/vllm", "/vllm", stage="vllm-whole", link=False)
    patch = steps.apply_patches(given.patches, VLLM_SOURCE, "/vllm")
    yield Stage("sparkbuild-vllm-source", COMPILER, [stock, patch])

    yield Stage("source-compiler", PACKAGES, [steps.apt("install ccache cmake")])

    mounts: list[Mount] = [
        CCACHE,
        Bind("/cutlass", "/cutlass", stage="cutlass-patched", writable=True),
        Bind("/vllm", "/vllm", stage="sparkbuild-vllm-source", writable=True),
    ]
    compiling = steps.compile_vllm(given.target, given.build.arch, given.externals, mounts)
    yield Stage(
        "vllm-libraries",
        "source-compiler",
        [
            Setting("ENV", [f"{COMPILE_VARIABLES} {CCACHE_PLACE}", CCACHE_MODE]),
            Setting("ARG", ["NINJA_TARGETS"]),
            *steps.in_ledger(compiling),
        ],
    )

    copy = CopyStep("/libraries", str(layout.SITE), stage="vllm-libraries")
    yield Stage("sparkbuild-compiled", below, [copy])


def _patched(given: Ingredients, below: str) -> Iterator[Stage]:
    changes: list[Instruction] = list(_changes(given, layout.INSTALLED_TREES))
    if given.kernel_files:
        library = f"/{layout.OVERLAY.name}"
        yield Stage(
            "sparkbuild-overlay",
            "scratch",
            [
                CopyStep("/etc/debian_version", "/", stage=PACKAGES, link=False),
                CopyStep(library, "/", stage="kernels", link=False),
            ],
            comment="BuildKit would put off stacking the wheels until the kernels are compiled, "
            "unless asked for a file.",
        )
        changes.append(CopyStep(library, str(layout.OVERLAY), stage="sparkbuild-overlay"))
    yield Stage(PATCHED, below, changes)


def _with_records(given: Ingredients) -> Iterator[Stage]:
    recipe = WriteStep("/sparkbuild-recipe.json", given.recipe_json)
    yield Stage("sparkbuild-recipe", "scratch", [recipe], "What the image says about itself.")

    mounts = [
        Bind("/var/lib/dpkg", "/system-dpkg", stage=PATCHED),
        Bind(recipe.target, "/recipe.json", stage="sparkbuild-recipe"),
        *steps.files([given.lock_path, *given.patch_files]),
    ]
    recorded = " ".join([given.lock_path, "/recipe.json", *given.patch_files])
    write = steps.module("write_records", "/records", [recorded], mounts)
    yield Stage("records", "python", [Setting("ARG", ["BASE BASE_ID"]), write])

    finishing: list[Instruction] = [CopyStep("/records", str(layout.RECORDS), stage="records")]
    if given.contents.tuned:
        folder = f"{layout.RECORDS}/moe-configs"
        finishing.append(CopyStep(MOE_CONFIGS, folder))
        finishing.append(Setting("ENV", [f"VLLM_TUNED_CONFIG_FOLDER={folder}"]))
    finishing.append(Setting("WORKDIR", ["/workspace"]))
    yield Stage("sparkbuild-image", PATCHED, finishing)


def _mods(names: Sequence[str], drop_stale_modules: bool) -> Iterator[Stage]:
    if not names:
        return
    comment = (
        "Mods get no secret. "
        "sparkbuild replaces this stage with a folder that has the user's CA bundle."
    )
    yield Stage("sparkbuild-ca", "scratch", comment=comment)

    below = "sparkbuild-image"
    for number, name in enumerate(names, 1):
        runs = [steps.run_mod(name)]
        # A mod may have changed the sources of a module that was compiled before it.
        if drop_stale_modules and number == len(names):
            runs.append(steps.module("prebuild", "drop_stale"))
        stage = Stage(f"mod-{number}", below, runs)
        yield stage
        below = stage.name


def _labelled(given: Ingredients, below: str) -> Stage:
    build = given.build
    description = (
        f"vLLM {build.vllm}, FlashInfer {build.flashinfer}, CUTLASS {build.cutlass}, "
        f"CUDA {build.cuda}; built by sparkbuild"
    )
    labels = [
        f'org.opencontainers.image.title="vLLM for {build.arch}"',
        f'org.opencontainers.image.version="{build.vllm}"',
        f'org.opencontainers.image.description="{description}"',
        f"{CONTENTS_LABEL}='{given.contents.model_dump_json()}'",
    ]
    return Stage("labelled", below, [Setting("LABEL", labels)])
