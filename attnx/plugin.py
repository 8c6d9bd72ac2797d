"""What a backend from outside attnx is built from. Pass it to `attnx.register_backend`."""

from attnx._core.backend import Backend, Installation
from attnx._core.call import Call
from attnx._core.capabilities import Capabilities, Limit, Reason
from attnx._core.options import Feature

__all__ = ["Backend", "Call", "Capabilities", "Feature", "Installation", "Limit", "Reason"]
