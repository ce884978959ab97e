"""The SBOM of a made-up image, held to the SPDX project's own validator."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest
from spdx_tools.spdx.parser.jsonlikedict.json_like_dict_parser import JsonLikeDictParser
from spdx_tools.spdx.validation.document_validator import validate_full_spdx_document
from support import ROOT, cli, write, write_mod, write_recipe

from sparkbuild.errors import BuildError
from sparkbuild.image.plan import make_plan
from sparkbuild.inside import inventory
from sparkbuild.publish import sbom
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.lockfile import Tree
from sparkbuild.recipe.origins import Origin

IMAGE = SimpleNamespace(
    id="sha256:" + "1" * 64,
    labels={"org.opencontainers.image.created": "2026-03-04T05:06:07+02:00"},
)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """With patches, a mod and a fork."""
    folder = tmp_path_factory.mktemp("recipe")
    recipe = write_recipe(folder, mods=[write_mod(folder, "mine", "true")])
    plan = make_plan(load_recipe(str(recipe)))
    pins = plan.lock.pins.model_copy(update={"vllm": Origin(git="https://forge.test/a/vllm")})
    tree = Tree(version=plan.lock.version_of("vllm"), commit="c" * 40, parts={"vllm": "d" * 64})
    return replace(plan, lock=plan.lock.model_copy(update={"pins": pins, "trees": {"vllm": tree}}))


def engine_printing(*lines):
    return SimpleNamespace(container=lambda *_: nullcontext(iter(lines)))


def describe(plan, python, debian=()):
    listed = json.dumps({"python": python, "debian": debian})
    return sbom.describe(plan, IMAGE, engine_printing("a warning", listed))


def test_the_document_is_valid_and_says_what_the_image_holds(plan):
    wheel = plan.lock.wheel("flashinfer-python", "arm64")
    python = [["FlashInfer_Python", wheel.version, "Apache-2.0"], ["by-a-mod", "1.0+local", ""]]
    debian = [["g++", "4:14.2.0-1", "arm64", "gcc-defaults"]]
    document = describe(plan, python, debian)

    assert validate_full_spdx_document(JsonLikeDictParser().parse(document)) == []
    assert document["creationInfo"]["created"] == "2026-03-04T03:06:07Z"
    packages = {package["name"]: package for package in document["packages"]}
    assert {plan.image, "CUTLASS", "mods/mine", "cutlass/sm120-k64"} <= set(packages)
    assert packages["flashinfer-python"]["checksums"][0]["checksumValue"] == wheel.sha256
    assert "checksums" not in packages["by-a-mod"]
    assert packages["vllm source"]["versionInfo"] == "c" * 40
    locator = packages["g++"]["externalRefs"][0]["referenceLocator"]
    assert locator.endswith("?arch=arm64&distro=debian-13&upstream=gcc-defaults")


def test_a_patch_is_for_the_python_package_and_not_for_debians_namesake(plan):
    document = describe(plan, [["vllm", "1", ""]], [["vllm", "2", "all", "vllm"]])
    packages = {package["SPDXID"]: package for package in document["packages"]}
    patched = [
        packages[link["relatedSpdxElement"]]
        for link in document["relationships"]
        if link["relationshipType"] == "PATCH_FOR"
    ]
    assert {package["versionInfo"] for package in patched if package["name"] == "vllm"} == {"1"}


@pytest.mark.parametrize(
    ("stated", "declared"),
    [
        ("mit or apache-2.0", "MIT OR Apache-2.0"),
        ("", "NOASSERTION"),
        ("Our Own Licence", "NOASSERTION"),
        ("()", "NOASSERTION"),
        ("(or MIT)", "NOASSERTION"),
        ("MIT AND " * 30 + "MIT", "NOASSERTION"),
    ],
)
def test_only_an_spdx_expression_is_declared_as_a_licence(plan, stated, declared):
    _image, package, *_ = describe(plan, [["a", "1", stated]])["packages"]
    assert package["licenseDeclared"] == declared


@pytest.mark.parametrize("lines", [[], ["dpkg-query: not found"]])
def test_an_image_that_cannot_list_its_packages_is_an_error(plan, lines):
    with pytest.raises(BuildError, match="cannot list the image's packages"):
        sbom.describe(plan, IMAGE, engine_printing(*lines))


def test_the_libraries_that_a_wheel_bundles_are_named(plan, tmp_path):
    write(tmp_path / "av-1.dist-info/METADATA", "Name: av\nVersion: 1\nLicense: BSD-3-Clause\n")
    files = ("av/_core.so", "av.libs/libx264-0a1b2c3d.so.165", "av.libs/libopus-4e5f6a7b.so.0")
    write(tmp_path / "av-1.dist-info/RECORD", "".join(f"{file},,\n" for file in files))
    dpkg = write(tmp_path / "bin/dpkg-query", "#!/bin/sh\n")
    dpkg.chmod(0o755)
    script = ROOT / "src/sparkbuild/inside/inventory.py"
    listed = cli(script, tmp_path, program=sys.executable, env={"PATH": str(dpkg.parent)}).stdout
    _image, package, *_ = sbom.describe(plan, IMAGE, engine_printing(listed))["packages"]
    assert package["summary"].startswith("It bundles libopus, libx264, which")


@pytest.mark.parametrize(
    "headers",
    [
        "License: MIT\nLicense-Expression: MIT OR Apache-2.0\nLicense-File: COPYING",
        "license: Copyright\n        \n          Name: not a field\n        The end",
        "Description: Old\n        License: not a field\nLicense:BSD",
        "Summary: No licence",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_inventory_reads_a_package_as_importlib_does(tmp_path, headers, newline):
    folder = tmp_path / "odd-1.dist-info"
    folder.mkdir()
    text = f"Name: odd\nVersion: 1\n{headers}\n\nLicense: in the description\n"
    (folder / "METADATA").write_text(text, newline=newline)
    distribution = metadata.PathDistribution(folder)
    used = ("name", "version", "license", "license-expression")
    whole = distribution.metadata
    assert inventory.fields_of(distribution) == {key: whole[key] for key in used if key in whole}
