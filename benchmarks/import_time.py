"""The time that `import attnx` adds to torch's import, in new processes. Exits with 1 from 100 ms on.

python -m benchmarks.import_time
"""

import argparse
import compileall
import statistics
import subprocess
import sys

import attnx.backends
from benchmarks.tables import add_json_flag, save

TARGET_MS = 100
PROCESSES = 7
_PROGRAM = "import time, torch; start = time.perf_counter(); import attnx; print(time.perf_counter() - start)"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_json_flag(parser)
    options = parser.parse_args()
    for package in (attnx, attnx.backends):  # as an install does, even where Python writes no bytecode
        compileall.compile_dir(package.__path__[0], quiet=1)
    times = [1e3 * float(subprocess.check_output([sys.executable, "-c", _PROGRAM])) for _ in range(PROCESSES)]
    median = statistics.median(times)
    save({"ms": median}, options.json)
    print(f"import attnx adds {median:.0f} ms, between {min(times):.0f} and {max(times):.0f}")
    return int(median >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
