"""Show which backend offers which feature, on this machine's device or on another.

attnx table
attnx table --device gfx90a --assume flash.ck=2.8.3 --markdown
"""

import argparse
import json

import attnx
from attnx._tools.cli._flags import add_machine_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_machine_flags(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON, with every backend")
    output.add_argument("--markdown", action="store_true", help="print Markdown")


def run(arguments: argparse.Namespace) -> int:
    table = attnx.feature_table(arguments.device, assume=dict(arguments.assume))
    if arguments.json:
        print(json.dumps(table.to_dict(), indent=2))
    else:
        print(table.to_markdown() if arguments.markdown else table)
    return 0
