"""vllm_interface FILE: ask the installed vLLM for its serve flags, their values and its variables.

`Interface` in `recipe/lockfile.py` describes the answer. Where this cannot tell what vLLM refuses,
it says nothing, and the value is then left for vLLM to judge.
"""

import json
import os
import sys
from pathlib import Path

from sparkbuild.inside.vllm_interface.architectures import architectures
from sparkbuild.inside.vllm_interface.flags import describe, name_of, needed_flags, serve_parser
from sparkbuild.inside.vllm_interface.probing import if_possible
from sparkbuild.inside.vllm_interface.values import value_rules


def _choose_a_platform() -> None:
    # With no GPU, the parser's defaults need a platform to be chosen for them.
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm import platforms

    if platforms.current_platform.is_unspecified():  # Older releases ignore the variable.
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()


def main(target: str) -> None:
    # Some configuration classes would ask the hub, and the answer must not depend on that.
    os.environ["HF_HUB_OFFLINE"] = "1"
    _choose_a_platform()
    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand

    command = ServeSubcommand()
    parser, fields = serve_parser(command)
    actions = {}
    for action in parser._actions:  # argparse has no public way to list them.
        if action.option_strings and action.dest != "help":
            actions[name_of(action).removeprefix("--")] = action
    flags = {name: describe(actions[name]) for name in sorted(actions)}
    switches = [name for name, flag in flags.items() if flag["kind"] == "switch"]
    values = value_rules(actions, fields) | needed_flags(parser, command, switches)
    variables = [name for name in envs.environment_variables if name.startswith("VLLM_")]
    interface = {
        "flags": flags,
        "variables": sorted(variables),
        "values": dict(sorted(values.items())),
    }
    with if_possible("architectures"):
        interface["architectures"] = architectures()
    Path(target).write_text(json.dumps(interface))


if __name__ == "__main__":
    main(sys.argv[1])
