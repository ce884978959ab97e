"""`images`, `shell` and `diff`, on small real images."""

import os
import pty
import subprocess

import pytest
from support import (
    LOCK,
    NATIVE,
    SPARKBUILD,
    build,
    cli,
    cli_json,
    docker,
    images_removed_afterwards,
    small_recipe,
    write_mod,
)

pytestmark = pytest.mark.outside


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """Recipes and their images. The second has a package less, and a mod."""
    plain = small_recipe(tmp_path_factory.mktemp("plain"))
    folder = tmp_path_factory.mktemp("modded")
    mod = write_mod(folder, "greeting", "echo hello > /opt/greeting")
    modded = small_recipe(folder, wheels=["packaging"], mods=[f"./{mod}"])
    with images_removed_afterwards():
        yield [(recipe, build(recipe)["image"]) for recipe in (plain, modded)]


def test_our_images_are_listed_and_a_name_keeps_one_from_being_old(two):
    (_, plain), (_, modded) = two
    docker("tag", modded, "sparkbuild:kept")
    listed = {image["content_tag"]: image for image in cli_json("images")["images"]}
    assert listed[modded]["names"] == ["sparkbuild:kept"]
    assert (listed[plain]["platform"], listed[plain]["vllm"]) == (NATIVE, LOCK.version_of("vllm"))
    assert listed[plain]["bytes"] > 50e6 and not listed[plain]["verified"]
    assert listed[plain]["old"] and not listed[modded]["old"]
    assert any(plain in line and line.endswith("old") for line in cli("images").stdout.splitlines())


def test_images_differ_as_their_recipes_do(two):
    (plain_recipe, plain), (modded_recipe, modded) = two
    assert cli_json("diff", plain_recipe, plain)["same"]
    of_images = cli_json("diff", plain, modded)
    of_recipes = cli_json("diff", plain_recipe, modded_recipe, "--platform", NATIVE)
    for section in ("packages", "patches", "mods", "build"):
        assert of_images[section] == of_recipes[section]
    assert [(each["name"], each["change"]) for each in of_images["packages"]] == [
        ("six", "removed")
    ]
    assert [each["name"] for each in of_images["mods"]] == ["greeting"]
    assert of_images["system_packages"] == [] and of_images["serve"] is None
    assert "docker pull absent:1" in cli("diff", plain, "absent:1", expect=3).stderr


def test_someone_elses_image_is_asked_for_its_packages(two):
    (_, plain), (_, modded) = two
    container = docker("create", modded, "true")
    try:
        docker("commit", "--change", 'LABEL sparkbuild.inputs=""', container, "sparkbuild:theirs")
    finally:
        docker("rm", container)
    found = cli_json("diff", plain, "sparkbuild:theirs")
    changes = {each["name"]: each["change"] for each in found["packages"]}
    assert changes["six"] == "removed" and "packaging" not in changes
    assert found["patches"] is None


def test_a_command_runs_in_the_recipes_image_with_its_words_and_its_status(two, tmp_path):
    recipe, image = two[1]
    words = ["$HOME", "a b", "--json", "'"]
    script = 'cat /opt/greeting; printf "%s\\n" "$NOTE" "$@"; touch ~/x /out/made; exit 9'
    options = ["-e", "NOTE=$x y", "-v", "./new:/out", "--network", "none"]
    command = ["--", "sh", "-c", script, "sh", *words]
    done = cli("shell", recipe, *options, *command, cwd=tmp_path, expect=9)
    assert done.stdout.splitlines() == ["hello", "$x y", *words]
    assert (tmp_path / "new/made").stat().st_uid == os.getuid()
    assert not docker("ps", "--all", "--quiet", f"--filter=ancestor={image}")


def test_on_a_terminal_it_is_bash(two):
    ours, theirs = pty.openpty()
    command = [SPARKBUILD, "shell", two[0][1], "--network", "none"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        try:
            os.write(ours, b'[ -t 0 ] && [ -n "$BASH_VERSION" ] && exit 5; exit 6\n')
            assert shell.wait(60) == 5
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


def test_a_recipe_that_is_not_built_is_not_built_for_a_shell(tmp_path):
    recipe = small_recipe(tmp_path, revision=41)
    assert f"Run: sparkbuild build -r {recipe}" in cli("shell", recipe, expect=3).stderr
