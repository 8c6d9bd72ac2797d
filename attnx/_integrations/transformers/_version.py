"""Refuses an old transformers with a reason. It is imported ahead of the internals that would be missing."""

import transformers
from packaging.version import Version

OLDEST = "5.17"

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(
        f"transformers is {transformers.__version__}, but attnx needs {OLDEST} or later. "
        f"Run: pip install 'transformers>={OLDEST}'"
    )
