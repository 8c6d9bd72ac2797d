"""What a backend from outside attnx is built from. Pass it to `attnx.register_backend`."""

from attnx._backend import Backend, Installation
from attnx._call import Call
from attnx._capabilities import Capabilities, Limit, Reason
from attnx._spec import Feature

__all__ = ["Backend", "Call", "Capabilities", "Feature", "Installation", "Limit", "Reason"]
