"""Give each command in /commands.json to vLLM's own parser, and print what it made of them."""

import json
from pathlib import Path

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
parsed = [parser.parse_args(words) for words in json.loads(Path("/commands.json").read_text())]
for arguments in parsed:
    serve.validate(arguments)
print(json.dumps([*map(vars, parsed)], default=str))
