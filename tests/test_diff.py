"""`diff` between recipes. test_images_and_shell.py compares images."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cli, cli_json, diff, write, write_mod, write_patch

from sparkbuild.image.makeup import Entry, Makeup, compare
from sparkbuild.launch.named_image import names_an_image
from sparkbuild.recipe.lockfile import read_lock

pytestmark = pytest.mark.usefixtures("new_home")


def recipe(folder, name, **keys):
    return write(folder / f"{name}.yaml", json.dumps({"extends": "qwen35-122b", **keys}))


def changes(found):
    return {each["name"]: (each["a"], each["b"]) for each in found}


def test_a_recipe_that_changes_nothing_is_the_same(tmp_path):
    mine = recipe(tmp_path, "mine", description="Other words")
    assert cli_json("diff", "qwen35-122b", mine)["same"]
    assert cli("diff", "qwen35-122b", mine).stdout.startswith("The same: Python packages, Patches")


def test_two_stacks_differ_in_the_packages_that_their_locks_do():
    names = ("vllm-0.34", "vllm-0.36")
    old, new = (read_lock(ROOT / f"recipes/stacks/{name}.lock").versions() for name in names)
    expected = {name: (old.get(name), new.get(name)) for name in old | new}
    found = cli_json("diff", *names)
    assert changes(found["packages"]) == {k: v for k, v in expected.items() if v[0] != v[1]}
    assert changes(found["build"])["vllm"] == (old["vllm"], new["vllm"])
    assert not found["same"] and found["system_packages"] is None


def test_patches_and_mods_are_compared_by_content_and_order(tmp_path):
    files = []
    for side, mods in (("a", ["one", "two", "gone"]), ("b", ["two", "one"])):
        for mod in mods:
            write_mod(tmp_path / side, mod, f"echo {side if mod == 'one' else 'same'}")
        write_patch(tmp_path / side / "fix.patch", diff("vllm/x.py", "1\n", f"{side}\n"))
        build = {"mods": [f"./{mod}" for mod in mods], "patches": ["./fix.patch"]}
        files.append(recipe(tmp_path / side, side, build=build))
    assert cli("diff", *files).stdout.splitlines()[:-1] == [
        "Patches",
        "  ~ vllm/fix: its files differ",
        "Mods",
        "  - gone",
        "  ~ one: its files differ",
        "  ~ (their order): one, two -> two, one",
    ]


def test_a_setting_is_the_same_however_it_is_written(tmp_path):
    spellings = [
        {"compilation-config": {"mode": 3}},
        {"compilation-config": '{"mode":3}'},
        {"compilation-config.mode": 3},
    ]
    first, *others = (
        recipe(tmp_path, f"r{number}", serve={"args": args})
        for number, args in enumerate(spellings)
    )
    for other in others:
        assert cli_json("diff", first, other)["same"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_secrets_are_compared_and_not_shown(tmp_path, options):
    def with_secret(name, secret):
        args = {"api-key": secret, "additional-config": {"password": secret}}
        return recipe(tmp_path, name, serve={"args": args, "env": {"HF_TOKEN": secret}})

    shown = cli("diff", with_secret("a", "5ecret-a"), with_secret("b", "5ecret-b"), *options).stdout
    assert "5ecret" not in shown
    assert all(name in shown for name in ("api-key", "password", "HF_TOKEN"))


def test_a_value_cannot_steer_the_terminal_or_fill_it(tmp_path):
    mine = recipe(tmp_path, "mine", serve={"env": {"NOTE": "\x1b[2J\n" + "x" * 5000}})
    shown = cli("diff", "qwen35-122b", mine).stdout
    assert "\x1b" not in shown and len(shown) < 300 and "+ env.NOTE" in shown


def test_a_thin_layer_and_another_image_are_told(tmp_path):
    args = {"distributed-executor-backend": "ray", "tensor-parallel-size": 2}
    ray = recipe(tmp_path, "ray", serve={"args": args})
    found = cli_json("diff", "qwen35-122b", ray)
    assert changes(found["packages"]) == {"ray": (None, "a thin layer")} and not found["build"]
    found = cli_json("diff", "qwen35-122b", recipe(tmp_path, "own", serve={"image": "mine:1"}))
    assert changes(found["serve"]) == {"image": (None, "mine:1")} and found["packages"] is None


def test_what_is_taken_for_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "12:30", "")
    assert all(map(names_an_image, ["a:1", "host:5000/a/b", "sha256:" + "a" * 64, "0123456789ab"]))
    assert not any(map(names_an_image, ["gemma4-26b", "a:1.yaml", "12:30", "./mine", "face"]))


sections = st.dictionaries(st.sampled_from("abcde"), st.sampled_from(["1", "2"]))


@given(sections, sections)
def test_the_differences_lead_from_one_side_to_the_other(a, b):
    sides = [
        Makeup("linux/arm64", {"packages": {name: Entry(text) for name, text in side.items()}})
        for side in (a, b)
    ]
    found = compare(*sides)["packages"]
    assert all(each.a == a.get(each.name) != each.b for each in found)
    result = a | {each.name: each.b for each in found}
    assert {name: text for name, text in result.items() if text} == b


@pytest.mark.parametrize(("platform", "count"), [("linux/arm64", 1), ("linux/amd64", 0)])
def test_another_file_of_one_version_counts_on_the_same_platform(platform, count):
    a = Makeup("linux/arm64", {"packages": {"torch": Entry("2", "one hash")}})
    b = Makeup(platform, {"packages": {"torch": Entry("2", "another")}})
    assert len(compare(a, b)["packages"]) == count
