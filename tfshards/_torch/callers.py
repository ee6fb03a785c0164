"""Which library is calling a reader.

accelerate and Lightning reach it through any `DataLoader`, which tells it nothing of them.
"""

import inspect
from types import FrameType


def caller(modules: str | tuple[str, ...]) -> FrameType | None:
    """Returns the innermost call under way in a module whose name begins so, if there is one."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(modules):
        frame = frame.f_back
    return frame
