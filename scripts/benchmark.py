"""Time sparkbuild beside a plain install of the same packages, and print a Markdown table.

    scripts/with-engine .venv/bin/python scripts/benchmark.py [PART...] [--verify IMAGE[=COMMIT]]

To start cold, each part runs `sparkbuild prune --cache`. It removes the images that it builds.
"""

import argparse
import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import docker
from rig import SPARKBUILD
from timing import WITH_OWN_KERNEL, append, heading, row

from sparkbuild import paths
from sparkbuild.engine import connect
from sparkbuild.image import buildkit
from sparkbuild.image.options import BuildOptions
from sparkbuild.image.plan import make_plan
from sparkbuild.image.steps import DEBIAN_PACKAGES
from sparkbuild.network import read_network
from sparkbuild.recipe.loader import load_recipe

PLAIN_INSTALL = """\
ARG BASE
FROM ${{BASE}}
RUN {online} sh /sparkbuild/inside/install-debs install {packages} python3-pip-whl
RUN {online} python3 "$(echo /usr/share/python-wheels/pip-*.whl)/pip" \
    install --no-cache-dir --target /tmp/uv uv=={uv} \
 && sh /sparkbuild/inside/with-network /tmp/uv/bin/uv pip install --system \
    --break-system-packages --no-cache --no-deps -r /sparkbuild/inside/requirements {options} \
 && rm -r /tmp/uv
"""
PLAIN_OPTIONS = {"plain install": "", "plain install with bytecode": "--compile-bytecode"}
ONLINE = (
    "--mount=type=secret,id=settings --mount=type=secret,id=netrc --mount=type=secret,id=ca"
    " --mount=source=src/sparkbuild/inside,target=/sparkbuild/inside"
    " sh /sparkbuild/inside/with-network"
)
PARTS = {
    "plain": "the two plain installs, with which the other native builds are compared",
    "unpatched": "a cold build with no patches",
    "cold": "a cold native build, its verification, and a build with nothing changed",
    "changes": "all of cold, then a changed mod and a changed kernel",
    "cross": "the same as cold, for linux/arm64 on another platform",
}
ROOT = Path(__file__).parents[1]
api = docker.from_env(timeout=900).api


def sparkbuild(*arguments: str | Path, env: dict[str, str] | None = None) -> tuple[float, Any, str]:
    """The whole process's seconds, its result, and its progress lines."""
    command = [SPARKBUILD, *arguments, "--json"]
    start = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - start, json.loads(done.stdout), done.stderr


@contextmanager
def from_cold() -> Iterator[list[str]]:
    """Start with no cache, and afterwards remove the images that the block lists."""
    sparkbuild("prune", "--cache")
    os.sync()
    images: list[str] = []
    try:
        yield images
    finally:
        for image in dict.fromkeys(reversed(images)):
            api.remove_image(image, force=True)


def plain_install(platform: str, options: str) -> tuple[float, int]:
    """Its seconds, and its image's bytes. It borrows a plan, for the base and the network."""
    plan = make_plan(load_recipe("qwen35-122b"), platform)
    wheels = plan.lock.wheels[plan.architecture]
    uv = plan.lock.wheel("uv", plan.architecture).version
    packages = " ".join(DEBIAN_PACKAGES)
    dockerfile = PLAIN_INSTALL.format(online=ONLINE, packages=packages, uv=uv, options=options)
    plan.context["Dockerfile"] = dockerfile.encode()
    requirements = "".join(f"{w.name}=={w.version} --hash=sha256:{w.sha256}\n" for w in wheels)
    plan.context["src/sparkbuild/inside/requirements"] = requirements.encode()
    output = ["--load", "--tag=sparkbuild-plain-install", f"--build-arg=BASE={plan.base}"]
    with from_cold() as images, connect() as engine:
        base = buildkit.find_base(plan, engine)
        building = BuildOptions(os.environ.get("SPARKBUILD_NETWORK"))
        start = time.monotonic()
        buildkit.run(plan, engine, base, read_network(), building, output)
        images.append("sparkbuild-plain-install")
        return time.monotonic() - start, api.inspect_image(images[0])["Size"]


def rebuild(recipe: Path, platform: str, images: list[str]) -> str:
    """Add the new image to `images`, and return what it cost."""
    time.sleep(1)  # Layers are dated to the second.
    start = int(time.time())
    seconds, built, progress = sparkbuild(
        "build", "-r", recipe, "--platform", platform, "--no-verify"
    )
    images.append(built["id"])
    new = sum(layer["Size"] for layer in api.history(built["id"]) if layer["Created"] >= start)
    finished = re.findall(r"  (.+): done in ([\d.]+)", progress)
    slow = [name for name, took in finished if float(took) > 5]
    steps = f"steps over 5 s: {', '.join(slow) or 'none'}"
    return f"{seconds:.1f} s, {new / 1e6:.2f} MB of new layers; {steps}"


def compared(seconds: float, baselines: dict[str, float]) -> str:
    ratios = [f"{seconds / took:.2f} x the {name}" for name, took in baselines.items()]
    return ", ".join([f"{seconds:.0f} s", *ratios])


def verification(image: str, commit: str, folder: Path) -> None:
    """Of an image that is there already, by this checkout's checks or by those of a commit."""
    source = ROOT
    if commit:
        source = folder
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    env = os.environ | {"PYTHONPATH": str(source / "src")}
    sparkbuild("verify", "--image", image, "--only=records", env=env)  # This compiles bytecode.
    seconds, report, progress = sparkbuild("verify", "--image", image, env=env)
    print(progress, file=sys.stderr)
    case = f"{image}: verification by {commit or 'this checkout'}"
    row(case, f"{seconds:.0f} s, {len(report['checks'])} checks")


def unpatched(platform: str, folder: Path, baselines: dict[str, float]) -> None:
    recipe = folder / "unpatched.yaml"
    recipe.write_text(f"extends: qwen35-122b\nbuild: {{patches: [], revision: {int(time.time())}}}")
    with from_cold() as images:
        seconds, built, _ = sparkbuild("build", "-r", recipe, "--platform", platform, "--no-verify")
        images.append(built["id"])
    row(f"{platform}: cold build with no patches", compared(seconds, baselines))


def changes(recipe: Path, platform: str, images: list[str]) -> None:
    """The recipe's image is built, and its last section is `build`."""
    folder = recipe.parent
    mod = shutil.copytree(paths.DATA / "mods/no-usage-stats", folder / "mod")
    append(recipe, "  mods: [mod]\n")
    rebuild(recipe, platform, images)
    append(mod / "run.sh", "echo changed\n")
    row(f"{platform}: a mod changed", rebuild(recipe, platform, images))

    shutil.copytree(paths.DATA / "patches/vllm", folder / "vllm")
    for source in folder.glob("vllm/*/*.cu"):
        append(source, "// changed\n")
    append(recipe, f"  patches: [{', '.join(WITH_OWN_KERNEL)}]\n")
    row(f"{platform}: the kernel changed", rebuild(recipe, platform, images))


def measure(platform: str, folder: Path, baselines: dict[str, float], with_changes: bool) -> None:
    # A revision of its own, so that no image of the user's is mistaken for the one to build.
    recipe = folder / "benchmark.yaml"
    recipe.write_text(f"extends: qwen35-122b\nbuild:\n  revision: {int(time.time())}\n")
    arguments: list[str | Path] = ["build", "-r", recipe, "--platform", platform]
    with from_cold() as images:
        seconds, built, progress = sparkbuild(*arguments, "--no-verify")
        images.append(built["id"])
        print(progress, file=sys.stderr)
        row(f"{platform}: cold build", compared(seconds, baselines))
        row(f"{platform}: image", f"{built['size'] / 1e9:.2f} GB")
        seconds, _, progress = sparkbuild(*arguments)
        print(progress, file=sys.stderr)
        row(f"{platform}: verification", f"{seconds:.0f} s")
        unchanged = statistics.median(sparkbuild(*arguments)[0] for _ in range(11))
        row(f"{platform}: nothing changed", f"{unchanged:.2f} s")
        if with_changes:
            changes(recipe, platform, images)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    described = "; ".join(f"{name}: {what}" for name, what in PARTS.items())
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=described)
    parser.add_argument("--cross", action="store_true", help="add the part cross")
    parser.add_argument(
        "--verify",
        action="append",
        default=[],
        metavar="IMAGE[=COMMIT]",
        help="first time the verification of this image, with that commit's code if one is given",
    )
    return parser.parse_args()


def main() -> None:
    options = read_options()
    parts = set(options.parts)
    if not parts and not options.verify:
        parts = set(PARTS) - {"cross"}
    if options.cross:
        parts.add("cross")
    native = f"linux/{api.version()['Arch']}"
    heading("Case", "Measured")
    for choice in options.verify:
        image, _, commit = choice.partition("=")
        with TemporaryDirectory() as folder:
            verification(image, commit, Path(folder))
    baselines = {}
    if "plain" in parts:
        for name, flags in PLAIN_OPTIONS.items():
            baselines[name], size = plain_install(native, flags)
            row(f"{native}: {name}", f"{baselines[name]:.0f} s, {size / 1e9:.2f} GB")
    with TemporaryDirectory() as folder:
        if "unpatched" in parts:
            unpatched(native, Path(folder), baselines)
        if parts & {"cold", "changes"}:
            measure(native, Path(folder), baselines, with_changes="changes" in parts)
        if "cross" in parts and native != "linux/arm64":
            measure("linux/arm64", Path(folder), {}, with_changes=False)


if __name__ == "__main__":
    main()
