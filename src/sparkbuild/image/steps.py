"""The commands that the stages run, each with the files that it needs.

Every command names sparkbuild, because `prune` knows our build cache by that: see cleanup.py.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sparkbuild.formats import layout
from sparkbuild.formats.memory_sizes import LIMIT_VARIABLE
from sparkbuild.formats.patchfile import Patch
from sparkbuild.image import own_code
from sparkbuild.image.dockerfile import Bind, Cache, Instruction, Mount, RunStep, Secret, Setting
from sparkbuild.recipe.patches import context_paths

OWN_FILES = "src/sparkbuild/"  # Where our package is in the context, as in a checkout.
LOCKED = "/locked"  # Where the stage `lock` has the lock's parts.
WITH_NETWORK = "sh /sparkbuild/inside/with-network"
INDENT = "    "  # Of a line that only goes on with a command's arguments.

DEBIAN_PACKAGES = (
    "ca-certificates",
    "python3",
    "python-is-python3",
    # FlashInfer, Triton and Inductor compile at run time.
    "g++",
    "python3-dev",
    # RDMA and NUMA.
    "ibverbs-providers",
    "libibverbs1",
    "libnuma1",
    "librdmacm1t64",
    # Mods expect these.
    "curl",
    "git",
    "patch",
    "wget",
)


class GitBuild(NamedTuple):
    """A Python package that is built from a commit."""

    name: str
    commit: str
    subdirectory: str
    version: str


def tree_path(sha256: str) -> str:
    """Where a fork's archive is in the context."""
    return f"trees/{sha256}.zip"


def requirements_path(package: str) -> str:
    return f"{package}.txt"


def git_archive_path(commit: str) -> str:
    return f"git/{commit}.tar"


def git_tools_path(package: str) -> str:
    return f"git/{package}-tools.txt"


def mod_path(name: str) -> str:
    return f"mods/{name}"


# Mounts.


def files(paths: Iterable[str]) -> list[Bind]:
    """Files of the context, with the same paths under /sparkbuild."""
    return [Bind(path, f"/sparkbuild/{path}") for path in paths]


def _script(name: str) -> Bind:
    return Bind(f"{OWN_FILES}inside/{name}", f"/sparkbuild/inside/{name}")


def _code(module: str, beside: Sequence[str] = ()) -> list[Bind]:
    """A module of inside/, all that it imports, and the files that it reads beside it."""
    paths = own_code.files_for(module) + [f"inside/{name}" for name in beside]
    return [Bind(f"{OWN_FILES}{path}", f"{own_code.FOLDER}/{path}") for path in paths]


def _lock_part(name: str) -> Bind:
    """A step that mounts only its part of the lock stays cached when another part changes."""
    return Bind(f"{LOCKED}/{name}", f"/sparkbuild/{name}", stage="lock")


def _network() -> list[Mount]:
    """What WITH_NETWORK needs: the user's indexes, logins and CA bundle."""
    return [Secret("settings"), Secret("netrc"), Secret("ca", mode="0444"), _script("with-network")]


# Kinds of command.


def _python(module: str) -> str:
    return f"python3 -B -m sparkbuild.inside.{module.removesuffix('/__main__')}"


def module(
    name: str,
    arguments: str = "",
    more_lines: Sequence[str] = (),
    mounts: Sequence[Mount] = (),
    beside: Sequence[str] = (),
) -> RunStep:
    """Run a module of inside/."""
    command = f"cd /sparkbuild && {_python(name)} {arguments}".rstrip()
    lines = [command] + [INDENT + line for line in more_lines]
    return RunStep([*mounts, *_code(name, beside)], lines)


def _online(command: str, mounts: Sequence[Mount]) -> RunStep:
    return RunStep([*mounts, *_network()], [WITH_NETWORK, INDENT + command])


def apt(arguments: str, more_lines: Sequence[str] = (), mounts: Sequence[Mount] = ()) -> RunStep:
    command = f"{WITH_NETWORK} sh /sparkbuild/inside/install-debs {arguments}"
    return RunStep([*mounts, *_network(), _script("install-debs")], [command, *more_lines])


def in_ledger(run: RunStep) -> list[Instruction]:
    """A step that takes much memory first claims it here, as BuildKit runs stages side by side."""
    ledger = Cache("sparkbuild-ledger", "/run/sparkbuild-ledger")
    return [Setting("ARG", [LIMIT_VARIABLE]), replace(run, mounts=[ledger, *run.mounts])]


# The commands.


def install_system(revision: int, mounts: Sequence[Mount] = ()) -> RunStep:
    more_lines = [
        INDENT + " ".join(DEBIAN_PACKAGES),
        # Mods written for other images expect Python 3.12's folder.
        f"&& ln -s python{layout.PYTHON} /usr/local/lib/python3.12",
        "&& install -d -m 1777 /home/sparkbuild /workspace",
        f"&& : revision {revision}",  # It does nothing, but a new number misses the cache.
    ]
    return apt("dist-upgrade", more_lines, mounts)


def gather_native_apt() -> RunStep:
    """The programs that apt and dpkg start, so that they need not run under emulation."""
    lines = [
        "mkdir -p /sparkbuild/native && cd /usr/bin && cp -R /usr/lib/apt/methods",
        INDENT + "apt-get dpkg-deb dpkg-split openssl "
        "basename cat cut find grep ln readlink rm sed sort tar tr wc",
        INDENT + "/sparkbuild/native",
    ]
    return RunStep([], lines)


def install_tools() -> RunStep:
    part = _lock_part("tools-${BUILDARCH}.txt")
    command = f"{_python('install_tools')} {part.target} /opt/tools"
    return _online(command, [part, *_code("install_tools")])


def install_wheels(layer: str, architecture: str) -> RunStep:
    part = _lock_part(f"{layer}-{architecture}.txt")
    command = f"{_python('install_wheels')} {architecture} {part.target}"
    return _online(command, [part, *_code("install_wheels")])


def install_requirements(path: str) -> RunStep:
    """Add the packages that a file of the context pins to a finished image."""
    install = "uv pip install --no-cache --compile-bytecode"
    command = f"env -C /sparkbuild {_python('locked_files')} {path} {install}"
    return _online(command, files([path]) + _code("locked_files"))


def install_git_tools(package: str, architecture: str) -> RunStep:
    path = git_tools_path(package)
    command = f"{_python('git_package')} tools /sparkbuild/{path} {architecture}"
    return _online(command, files([path]) + _code("git_package"))


def run_git_package(action: str, package: GitBuild, tools_stage: str) -> RunStep:
    """This runs the package's own code, so it gets no secret."""
    archive = git_archive_path(package.commit)
    mounts = [Bind("/build-tools", "/build-tools", stage=tools_stage), *files([archive])]
    what = f"{archive} {package.subdirectory or '.'} {package.version}"
    return module("git_package", action, [what], mounts)


def for_target(package: str, architecture: str) -> str:
    """Debian's name for the build of a package, such as g++, that works on that platform's code."""
    return f"{package}-{layout.triplet(architecture).replace('_', '-')}"


def strip_triton(architecture: str) -> RunStep:
    library = layout.SITE / "triton/_C/libtriton.so"
    strip = f"{layout.triplet(architecture)}-strip"
    installing = apt(f"install {for_target('binutils', architecture)}")
    # The stage has the builder's own already, so only a cross build pays for apt.
    lines = [f"command -v {strip} ||", INDENT + installing.lines[0]]
    return replace(installing, lines=[*lines, f"&& {strip} --strip-debug {library}"])


def fetch(source: str, folder: str) -> RunStep:
    """Download and unpack the sources that the lock has under this name."""
    part = _lock_part(f"{source}.json")
    return _online(f"{_python('fetch')} {part.target} {folder}", [part, *_code("fetch")])


def unpack_fork(sha256: str, folder: str, then: str = "") -> RunStep:
    archive = tree_path(sha256)
    rest = f"{sha256} && {then}" if then else sha256
    return module("install_tree", f"{archive} {folder}", [rest], files([archive]))


def lay_fork_over_release(project: str, sha256: str) -> RunStep:
    archive = tree_path(sha256)
    removed = f"removed-from-{project}.json"
    mounts = [_lock_part(removed), *files([archive])]
    return module("install_tree", f"{archive} {layout.SITE}", [f"{sha256} {removed}"], mounts)


def apply_patches(patches: Sequence[Patch], tree: str, folder: str | Path) -> RunStep:
    """Apply those of the patches that change this tree."""
    patch_paths = []
    needed = []
    for patch in patches:
        if patch.part(tree):
            in_context = context_paths(patch)
            patch_paths.append(in_context[patch.path])
            needed.append(in_context[patch.path])
            needed += [in_context[added] for added in patch.adds.values()]
    # Two patches may add the same file.
    return module("apply_patches", f"{tree} {folder}", patch_paths, files(dict.fromkeys(needed)))


def compile_vllm(
    target: str, arch: str, externals: Sequence[str], mounts: Sequence[Mount]
) -> RunStep:
    arguments = f"{target} {arch} ${{NINJA_TARGETS}}"
    beside = ["stamp.h", "cutlass.cmake", "retarget.py"]
    if not externals:
        return module("compile_source", arguments, mounts=mounts, beside=beside)
    # vLLM's build downloads the sources of its external projects.
    variable = f'EXTERNALS="{" ".join(externals)}"'
    command = f"env -C /sparkbuild {variable} {_python('compile_source')} {arguments}"
    return _online(command, [*mounts, *_code("compile_source", beside)])


def ask_vllm() -> RunStep:
    return module("vllm_interface/__main__", "/interface.json")


def run_mod(name: str) -> RunStep:
    mounts = [
        Bind(mod_path(name), "/sparkbuild/mod"),
        Bind("", "/run/secrets", stage="sparkbuild-ca"),
        _script("with-network"),
        _script("run-mod"),
        replace(_script("patch_for_mods.py"), target="/sparkbuild/inside/mod-tools/patch"),
    ]
    words = '"sh", "/sparkbuild/inside/with-network", "bash", "/sparkbuild/inside/run-mod"'
    return RunStep(mounts, [f'[{words}, "{name}"]'])
