"""Seeded random Arrow tables, with nulls at any depth."""

import datetime
import decimal

import pyarrow as pa

_MOMENT = datetime.datetime(2021, 3, 4, 5, 6, 7, 8000)
_VALUES = {
    pa.bool_(): [False, True],
    pa.int8(): [0, -128, 5],
    pa.int64(): [0, -(2**63), 2**53 + 1],
    pa.uint64(): [0, 2**64 - 1],
    pa.float32(): [0.0, -1.5],
    pa.float64(): [0.0, 0.1, float("inf")],
    pa.string(): ["", "null", "é\0"],
    pa.large_string(): ["", "a"],
    pa.binary(): [b"", b"\xff"],
    pa.binary(2): [b"\0\0", b"ab"],
    pa.date32(): [_MOMENT.date(), datetime.date(9999, 12, 31)],
    pa.time64("us"): [_MOMENT.time()],
    pa.timestamp("ms"): [_MOMENT, datetime.datetime(1, 1, 1)],
    pa.timestamp("ns", "+01:00"): [0, 10**18 + 1],
    pa.duration("ms"): [0, -5],
    pa.decimal128(20, 2): [decimal.Decimal("-123456789012345678.10"), decimal.Decimal("0.00")],
    pa.null(): [None],
}


def _field(name, random, depth):
    form = random.choice(["value", "value", "list", "list", "large", "fixed", "struct", "map"])
    if not depth or form == "value":
        kind = random.choice(list(_VALUES))
    elif form == "struct":
        kind = pa.struct([_field(key, random, depth - 1) for key in "xy"[: random.randint(1, 2)]])
    elif form == "map":
        kind = pa.map_(pa.string(), _field("value", random, depth - 1))
    else:
        item = _field("item", random, depth - 1)
        kind = {"list": pa.list_(item), "large": pa.large_list(item), "fixed": pa.list_(item, 2)}[
            form
        ]
    return pa.field(name, kind, nullable=kind == pa.null() or random.random() < 0.8)


def _maker(field, random):
    """Returns a function that makes a value. Each depth has its own share of nulls."""
    kind, share = field.type, random.choice([0, 0, 0.05, 0.4, 0.4, 1]) if field.nullable else 0
    inner = [_maker(kind.field(n), random) for n in range(kind.num_fields)]
    sizes = random.choice([[2], [0, 1, 3], [0, 1, 3], [1, 2], [0]])

    def make():
        if random.random() < share:
            return None
        if not inner:
            return random.choice(_VALUES[kind])
        if pa.types.is_struct(kind):
            return {member.name: each() for member, each in zip(kind, inner, strict=True)}
        return [inner[0]() for _ in range(getattr(kind, "list_size", random.choice(sizes)))]

    return make


def random_table(random, columns, rows):
    schema = pa.schema([_field(f"c{n}", random, 3) for n in range(columns)])
    makers = [_maker(field, random) for field in schema]
    return pa.table([[make() for _ in range(rows)] for make in makers], schema=schema)
