"""The Python in which the notebooks and the manual's examples run.

`.ci/run` names one that is set up as Colab is, and gets tfshards from a wheel.
"""

import os
import sys

PYTHON = os.environ.get("TFSHARDS_USER_PYTHON", sys.executable)
TORCH_PYTHON = os.environ.get("TFSHARDS_TORCH_PYTHON")  # This one has no TensorFlow.
WHEEL = os.environ.get("TFSHARDS_WHEEL")


def environment(python=PYTHON):
    """That of a user who has activated `python`'s environment."""
    path = os.pathsep.join([os.path.dirname(python), os.environ["PATH"]])
    inherited = {name: os.environ[name] for name in os.environ.keys() - {"TF_ENABLE_ONEDNN_OPTS"}}
    return {**inherited, "PATH": path, "TF_CPP_MIN_LOG_LEVEL": "2"}
