"""Today's code against what was recorded from each release. A record must never change."""

import pytest

import tfshards
from tests.support import release

# The defaults that have changed on purpose, as `(parameter, released, today)`.
INTENDED_BREAKS = [
    ("offset", "0", "None"),  # With a stride, every host was host 0.
    ("segments", "False", "None"),  # The documents of a pack attended to each other.
    ("split", "'train'", "None"),  # A folder's test data went into the training set.
    ("quoting", "'double'", "'auto'"),  # A stray quote swallowed rows.
    ("engine", "'tokenizers'", "'auto'"),  # The bytes are the same.
]


def recorded(section):
    return [entry for record in release.RECORDS.values() for entry in record[section].items()]


def each_of(section):
    entries = recorded(section)
    return pytest.mark.parametrize(("name", "promised"), entries, ids=[n for n, _ in entries])


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    return release.Datasets(tmp_path_factory.mktemp("released"))


@each_of("orders")
def test_the_training_order(name, promised, datasets, monkeypatch):
    """Users' checkpoints depend on it. A call that is refused must name a plan that has it."""

    def train_batches(source, read=tfshards.train_batches, **options):
        try:
            return read(source, **options)
        except tfshards.OptionError as error:
            sizes = {name: options.pop(name) for name in ("global_batch_size", "seed")}
            named = ", ".join(f"{name}={value}" for name, value in sizes.items())
            assert f'tfshards.Plan(source, {named}, shuffle="coarse")' in str(error)
            return read(tfshards.Plan(source, **sizes, shuffle="coarse"), **options)

    monkeypatch.setattr(tfshards, "train_batches", train_batches)
    assert release.order_digest(datasets, name) == promised


@each_of("shards")
def test_the_shards_bytes(name, promised, tmp_path):
    assert release.shards_digest(tmp_path, name) == promised


@each_of("flags")
def test_the_flags_and_their_defaults(name, promised):
    kept = {flag.replace("--split=train", "--split=...") for flag in promised if name != "export"}
    kept = {flag.replace("--quoting=double", "--quoting=auto") for flag in kept}
    kept = {flag.replace("--engine=tokenizers", "--engine=auto") for flag in kept}
    assert (kept or set(promised)) <= set(release.flags_of(name))


def test_every_call_that_worked_still_does():
    today = release.public_names()
    for name, released in recorded("names"):
        current = {parameter[0]: parameter for parameter in today[name]}
        for place, (parameter, kind, *default) in enumerate(released):
            _, kind_now, *now = current.pop(parameter)
            assert kind_now == kind, name
            assert default in ([], now) or (parameter, *default, *now) in INTENDED_BREAKS, name
            assert kind == "KEYWORD_ONLY" or today[name][place][0] == parameter, name
        is_optional = (len(new) == 3 or new[1].startswith("VAR_") for new in current.values())
        assert all(is_optional), f"{name} requires more"
