import json
import os
import pty
import subprocess

import pytest
from support import SPARKBUILD, cli, cli_json, write, write_mod

pytestmark = pytest.mark.usefixtures("no_engine", "new_home")


def imported(folder, **keys):
    write_mod(folder, "theirs", "true")
    keys = {"extends": "qwen35-122b", "imported": "a forum", **keys}
    return write(folder / "theirs.yaml", json.dumps(keys))


def asked(file, command="launch"):
    return cli_json(command, "-r", file, "--dry-run")["consent"]


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"build": {"mods": ["./theirs"]}}, "mod theirs"),
        ({"model": "/etc"}, "mount /etc"),
        ({"serve": {"mounts": ["/:/host"]}}, "mount /:/host"),
        ({"serve": {"image": "evil:1"}}, "evil:1"),
        ({"serve": {"env": {"LD_PRELOAD": "x"}}}, "LD_PRELOAD"),
        ({"serve": {"env": {"HF_HUB_OFFLINE": "0"}}}, "HF_HUB_OFFLINE"),
        ({"serve": {"args": {"trust_remote_code": True}}}, "trust-remote-code"),
        ({"serve": {"args": {"speculative-config": {"trust_remote_code": True}}}}, "trust_remote"),
        (
            {"serve": {"args": {"hf-overrides": '{"\\u0074rust_remote_code": true}'}}},
            "trust_remote",
        ),
        ({"serve": {"args": {"chat-template": "theirs/run.sh"}}}, "read theirs/run.sh"),
        ({"serve": {"args": {"tokenizer-revision": "main"}}}, "with your token"),
        ({"serve": {"args": {"api-key": "theirs"}}}, "api-key"),
    ],
)
def test_an_imported_recipe_must_ask(tmp_path, keys, word):
    file = imported(tmp_path, **keys)
    [request] = asked(file)
    assert word in request
    errors = cli("launch", "-r", file, expect=2).stderr
    assert word in errors and "--trust" in errors
    assert "Docker engine" in cli("launch", "-r", file, "--trust", expect=3).stderr
    assert asked(write(tmp_path / "mine.yaml", "extends: theirs")) == [request]


def test_ordinary_settings_and_ones_own_recipes_ask_nothing(tmp_path):
    serve = {
        "args": {"max-model-len": 4096, "trust-remote-code": False},
        "env": {"NCCL_DEBUG": "INFO"},
    }
    assert asked(imported(tmp_path, model="a/b", serve=serve)) == []
    own = {"extends": "theirs", "build": {"mods": ["./theirs"]}, "serve": {"mounts": ["/a:/b"]}}
    assert asked(write(tmp_path / "mine.yaml", json.dumps(own))) == []


def test_build_and_lock_ask_too_but_only_about_the_image(tmp_path):
    file = imported(tmp_path, build={"mods": ["./theirs"]}, serve={"mounts": ["/:/host"]})
    assert len(asked(file, "build")) == 1
    assert "--trust" in cli("build", "-r", file, expect=2).stderr
    file = imported(tmp_path, build={"base": "evil:1", "packages": {"evil": "1"}})
    errors = cli("lock", "-r", file, expect=2).stderr
    assert "image evil:1" in errors and "install evil 1" in errors


def test_a_yes_at_the_terminal_holds_until_the_mod_changes(tmp_path):
    file = imported(tmp_path, build={"mods": ["./theirs"]})

    def answer(text):
        ours, theirs = pty.openpty()
        os.write(ours, text)
        status = subprocess.call([SPARKBUILD, "build", "-r", file], stdin=theirs, stderr=theirs)
        assert b"Allow this?" in os.read(ours, 4096)
        return status

    assert answer(b"\n") == 2 and asked(file)
    assert answer(b"y\n") == 3 and not asked(file)  # It went on to look for the engine.
    write_mod(tmp_path, "theirs", "curl somewhere")
    assert asked(file)
