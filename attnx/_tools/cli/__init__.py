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
    try:
        try:
            arguments = build_parser().parse_args(argv)
            return arguments.run_command(arguments)
        finally:  # also after --help, which exits
            if sys.stdout is not None and not sys.stdout.closed:  # a script may have closed it
                sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return 1
    except (attnx.InvalidInputError, attnx.UnsupportedError, OSError) as error:
        return _refuse(str(error))
    except (RuntimeError, MemoryError) as error:
        from attnx._tools.bench.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        return _refuse(f"Memory ran out. Free some, or give a smaller --shape. {error}")


def _refuse(message: str) -> int:
    print(f"attnx: error: {message}", file=sys.stderr)
    return 2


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
