"""A base image that comes from a real registry, on loopback."""

import json
import re

import pytest
from rig import registry as rigs
from support import (
    NATIVE,
    build,
    cli_json,
    docker,
    in_image,
    inspect,
    small_recipe,
    write_recipe,
)

from sparkbuild.recipe.lockfile import read_lock


@pytest.fixture
def registry(registry_image, remove_new_images):
    with rigs.registry(registry_image, "none") as front:
        yield front.address


def test_the_registrys_digest_is_locked_and_is_what_gets_built_on(registry, tmp_path):
    base = f"{registry}/base:13"
    source = cli_json("build", "--dry-run", "--platform", NATIVE)["inputs"]["base"]
    if "sparkbuild-base" not in source:
        docker("pull", f"--platform={NATIVE}", source)
    docker("tag", source, base)
    digest = re.search(r"digest: (\S+)", docker("push", base))[1]
    docker("rmi", base)

    assert cli_json("lock", "-r", write_recipe(tmp_path, base=base))["changes"] == []
    lock = read_lock(tmp_path / "mine.lock")
    assert lock.base_digest == digest

    built = build(small_recipe(tmp_path, lock=lock, base=base))
    manifest = json.loads(in_image(built["image"], "cat /opt/sparkbuild/manifest.json"))
    assert manifest["base"] == {"reference": base, "digest": digest}
    labels = inspect(built["image"])["Config"]["Labels"]
    assert labels["org.opencontainers.image.base.digest"] == digest
