"""These tests import no TensorFlow. `tools/torch_env.sh` makes an environment for them."""

import importlib.util

import numpy as np
import pytest

import tfshards

if not all(map(importlib.util.find_spec, ["torch", "torchdata", "trl", "lightning"])):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Documents of a few words each, as GPT-2's ids."""
    rng, words = np.random.default_rng(0), ["one", "small", "step", "for", "a", "shard"]
    documents = (" ".join(rng.choice(words, rng.integers(1, 20))) for _ in range(2000))
    return tfshards.tokenize(documents, tmp_path_factory.mktemp("text") / "data", workers=1)
