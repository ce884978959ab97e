"""Help, parsing and `report`."""

import json
import platform
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
from support import NATIVE, ROOT, cli, cli_json, small_recipe, write, write_model

from sparkbuild.cli import application
from sparkbuild.cli.report import _anonymous
from sparkbuild.network import Network

COMMANDS = typer.main.get_group(application).commands


def parse(line):
    _, name, *words = shlex.split(re.split(r" [>|#]", line)[0])
    command = COMMANDS[name]
    if name == "export":
        command = command.commands[words.pop(0)]
    return command.make_context(name, words).params


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_is_whole_and_has_an_example_that_parses(name):
    shown = cli(name, "--help", env={"COLUMNS": "80"}).stdout
    shown = re.sub(r"\x1b\[[\d;]*m", "", shown)  # In CI, Typer colours even a pipe.
    cut_short = re.findall(r"\S+…", shown)
    # Only the second spelling of --gpu-mem is too long for any table of this width.
    assert all(word.startswith("--gpu-mem,") for word in cut_short), cut_short
    [example] = re.findall(r"Example: (.+)", shown)
    assert example.startswith(f"sparkbuild {name}")
    assert f"Example: {example}".strip() == COMMANDS[name].epilog
    parse(example)


def test_help_imports_none_of_the_commands_logic():
    script = "import sys; from sparkbuild import cli; cli.run(['--help']); print(*sys.modules)"
    imported = set(cli("-c", script, program=sys.executable).stdout.splitlines()[-1].split())
    assert "sparkbuild.cli.publish" in imported
    assert not imported & {"click", "docker", "jinja2", "pydantic", "requests", "yaml"}


def test_each_command_in_the_manual_parses():
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    blocks = "".join(re.findall(r"(?s)```sh\n(.+?)```", text)).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:sparkbuild|scripts/run) .+", blocks)
    assert len(lines) > 20
    for line in lines:
        parse(line)


def test_a_wrong_option_is_an_error_like_any_other():
    said = cli_json("build", "--recipee", "a", expect=2)
    assert "Did you mean" in said["error"] and said["remedy"] == "See 'sparkbuild build --help'."


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("build", {"copy_to": ()}),
        ("build --copy-to", {"copy_to": ("+",)}),
        ("build -c --json", {"copy_to": ("+",), "as_json": True}),
        ("build -c a,b --copy-to=c -cd", {"copy_to": ("a,b", "c", "d")}),
        ("build --base -c --json", {"copy_to": (), "base": "-c", "as_json": True}),
        ("launch", {"nccl_debug": None}),
        ("launch --nccl-debug warn", {"nccl_debug": "WARN"}),
        ("launch --nccl-debug -- -O3", {"nccl_debug": "INFO", "vllm": ("-O3",)}),
        ("launch -- --nccl-debug -d", {"nccl_debug": None, "vllm": ("--nccl-debug", "-d")}),
    ],
)
def test_some_options_may_go_without_their_value(line, expected):
    values = parse(f"sparkbuild {line}")
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize("folder", ["", "absent"])
def test_mods_are_not_looked_for_in_what_is_no_folder(folder):
    said = cli_json("check", "--mods-dir", folder, expect=2)
    assert said["error"] == f"Invalid value for '--mods-dir': '{folder}' is not a folder."


def test_a_report_keeps_each_steps_answer_and_stops_at_a_failed_build(
    tmp_path, made_up_gpu, remove_new_images
):
    stack = small_recipe(tmp_path)
    write_model(tmp_path / "model")
    recipe = write(tmp_path / "mine.yaml", json.dumps({"extends": str(stack), "model": "./model"}))
    options = ("-r", recipe, "--platform", NATIVE)
    assert "build failed" in cli("report", *options, cwd=tmp_path, expect=6).stderr
    steps = json.loads((tmp_path / "sparkbuild-report.json").read_text())["steps"]
    assert list(steps) == ["machine", "build"]
    assert "580.95.05" in str(steps["machine"]["result"]["checks"])
    assert not steps["build"]["result"]["verification"]["passed"]
    assert "exists already" in cli("report", *options, cwd=tmp_path, expect=2).stderr


def test_a_report_names_no_home_host_gpu_or_mirror():
    network = Network("https://me:hunter22@mirror.test/simple", (), (), {}, None, None)
    said = [
        f"{Path.home()}/.cache on {platform.node()}",
        "GPU-0a1b2c3d-0000-1111-2222-333344445555",
        f"{network.index} refused hunter22",
    ]
    assert _anonymous({platform.node(): said, "size": 3}, network) == {
        "<host>": ["~/.cache on <host>", "<gpu>", "<url>/simple refused ****"],
        "size": 3,
    }


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.+)", target.read_text().lower())
                known = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in known, (page, path, anchor)
