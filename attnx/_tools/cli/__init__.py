"""The `attnx` command.

Each public module of this package is a subcommand. It defines `add_arguments(parser)` and
`run(arguments) -> int`, and its docstring is its help. All are imported at every start, so each keeps its
heavy imports inside `run`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import attnx


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        code = arguments.run_command(arguments)
        sys.stdout.flush()
        return code
    except (attnx.InvalidInputError, attnx.UnsupportedError) as error:
        print(f"attnx: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnx", description=attnx.__doc__)
    parser.add_argument("--version", action="version", version=f"attnx {attnx.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(
            found.name,
            help=description.partition("\n")[0].replace("%", "%%"),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser
