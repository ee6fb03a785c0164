import gzip
import itertools
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support.chat import byte_tokenizer, chat_dataset, conversations, masked
from tests.support.tables import save
from tests.support.text import EOT, documents_of
from tfshards._inputs.files import InputFile
from tfshards._inputs.skipped import Skipped
from tfshards._sources.tokens import files as token_files
from tfshards._sources.tokens import formats as token_formats

REAL = Path(__file__).parents[3] / "shared/data/megatron_text_document"
_RNG = random.Random(0)
DOCUMENTS = [[*_RNG.choices(range(50_000), k=_RNG.choice([0, 1, 5, 600])), EOT] for _ in range(70)]
STREAM = np.concatenate(DOCUMENTS)
ENDS = np.cumsum([len(ids) for ids in DOCUMENTS])


def megatron(folder, dtype="i4", code=4):
    sequences = [part for ids in DOCUMENTS for part in (ids[:3], ids[3:])]
    lengths = np.array([len(part) for part in sequences])
    bounds = np.array([0, *range(0, len(sequences) + 1, 2)])  # The first document is empty.
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    (folder / "m.idx").write_bytes(
        header + lengths.astype("i4").tobytes() + offsets.tobytes() + bounds.tobytes()
    )
    STREAM.astype(dtype).tofile(folder / "m.bin")


def datatrove(folder):
    STREAM.astype("u4").tofile(folder / "a.ds")
    ENDS.astype("u8").tofile(folder / "a.ds.index")
    (folder / "a.ds.metadata").write_text(f"gpt2|4\r\n{len(STREAM)}\r\n1 kT")


def dolma(folder):
    STREAM.astype("u2").tofile(folder / "a.npy")
    lines = (f'{a},{b},id,"s3, with a comma",1\r\n' for a, b in itertools.pairwise([0, *ENDS]))
    (folder / "a.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))


def llmc(path, ids, magic=20240520, version=1, dtype="u2"):
    path.write_bytes(
        np.array([magic, version, len(ids)] + [0] * 253, "i4").tobytes()
        + ids.astype(dtype).tobytes()
    )


def nanogpt(folder):
    for name, part in zip("abc", np.split(STREAM, [ENDS[9], ENDS[-1] - 1]), strict=True):
        part.astype("u2").tofile(folder / f"{name}.bin")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("make", "pattern", "options"),
    [
        (megatron, "m", {"store_as": "bytes"}),
        (megatron, "m.idx", {}),
        (lambda folder: megatron(folder, "u2", 8), "*", {}),
        (datatrove, "", {"tokenizer": "gpt2"}),
        (dolma, "", {"dtype": "uint16"}),
        (nanogpt, "", {"dtype": "uint16", "eos_id": EOT}),
        (lambda folder: np.save(folder / "a.npy", STREAM), "a.npy", {"eos_id": EOT}),
    ],
)
def test_each_format_gives_its_documents(make, pattern, options, small_tasks, folder, out):
    make(folder)
    data = tfshards.import_tokens(
        folder / pattern, out, shard_tokens=1000, record_tokens=99, **options
    )
    assert documents_of(data) == DOCUMENTS
    assert data.schema["text"].stored_as == (
        "raw:uint16" if "store_as" in options else "int64_list"
    )
    assert data.manifest["skipped"] == (
        {"empty_documents": 1} if (folder / "m.idx").exists() else {}
    )
    if "tokenizer" in options:
        assert tfshards.head(data, documents=True, max_length=999)[0].endswith("<|endoftext|>")


def test_in_llmc_files_the_end_of_text_leads(small_tasks, folder, out):
    stream = np.roll(STREAM, 1)
    llmc(folder / "a.bin", stream[:1001])
    llmc(folder / "b.bin", stream[1001:], 20240801, 7, "u4")
    assert documents_of(tfshards.import_tokens(folder, out, eos_id=EOT)) == [
        [EOT, *ids[:-1]] for ids in DOCUMENTS
    ]
    assert tfshards.import_tokens(folder, out, overwrite=True).num_documents == 2


@pytest.mark.skipif(not REAL.with_suffix(".idx").exists(), reason="needs Megatron-LM's test files")
def test_a_real_megatron_pair_goes_in_and_comes_back(tmp_path, out):
    data = tfshards.import_tokens(REAL, out)
    assert (
        documents_of(data) == np.fromfile(REAL.with_suffix(".bin"), "i4").reshape(1000, 5).tolist()
    )
    tfshards.export(data, tmp_path / "back", to="memmap")
    assert (tmp_path / "back/text.bin").read_bytes() == REAL.with_suffix(".bin").read_bytes()
    assert np.fromfile(tmp_path / "back/document_starts.bin", "i8").tolist() == list(
        range(0, 5000, 5)
    )


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (nanogpt, {}, "a.bin does not record its dtype"),
        (lambda f: (nanogpt(f), cut(f / "b.bin", 1)), {"dtype": "uint16"}, "b.bin.*do not divide"),
        (dolma, {"dtype": "uint8"}, "Pass --dtype=uint16"),
        (
            lambda f: (dolma(f), cut(f / "a.npy", 2)),
            {"dtype": "uint16"},
            rf"a.csv.gz ends at token {len(STREAM):,}, but .*a.npy has {len(STREAM) - 1:,}",
        ),
        (lambda f: (megatron(f), cut(f / "m.bin", 4)), {}, "m.bin is cut short"),
        (lambda f: (megatron(f), cut(f / "m.idx", 8)), {}, "m.idx is cut short"),
        (lambda f: (megatron(f), (f / "m.bin").unlink()), {}, "m.bin does not exist"),
        (lambda f: megatron(f, "f4", 7), {}, "dtype code 7"),
        (megatron, {"dtype": "uint16"}, "records that it holds int32"),
        (lambda f: (megatron(f), (f / "m.idx").write_bytes(b"TNTIDX\0\0")), {}, "older TNTIDX"),
        (lambda f: (datatrove(f), cut(f / "a.ds", 4)), {}, "a.ds.index ends at"),
        (lambda f: (llmc(f / "a.bin", STREAM), cut(f / "a.bin", 2)), {}, "a.bin is cut short"),
        (lambda f: llmc(f / "a.bin", STREAM, 20240522), {}, "evaluation file"),
        (lambda f: np.save(f / "a.npy", [1, -5]), {}, "token 1 is -5"),
        (
            lambda f: np.save(f / "a.npy", [60_000]),
            {"tokenizer": "gpt2"},
            "ids run from 0 to 50,256",
        ),
    ],
)
def test_bad_token_files(make, options, message, folder, out):
    make(folder)
    with pytest.raises(tfshards.Error, match=message):
        tfshards.import_tokens(folder, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("make", "main", "mutated"),
    [
        (megatron, "m.bin", "m.idx"),
        (datatrove, "a.ds", "a.ds.index"),
        (dolma, "a.npy", "a.csv.gz"),
        (lambda f: llmc(f / "a.bin", STREAM), "a.bin", "a.bin"),
    ],
)
def test_mutated_headers_are_read_or_refused(make, main, mutated, folder):
    make(folder)
    good, rng, refused = (folder / mutated).read_bytes(), random.Random(0), 0
    for _ in range(400):
        content = bytearray(good)
        content[rng.randrange(rng.choice([12, 40, len(good)]))] = rng.choice(
            [0, 128, 255, rng.randrange(256)]
        )
        (folder / mutated).write_bytes(content)
        file = InputFile(str(folder / main), (folder / main).stat().st_size)
        try:
            token_files.check_index(
                token_formats.open_token_file((file,), np.dtype("u2")), Skipped()
            )
        except tfshards.Error:
            refused += 1
    assert 40 < refused < 400


def flat_index(bounds):
    """Megatron's index with one sequence for each document or, with no `bounds`, fairseq's."""
    lengths = np.diff(ENDS, prepend=0)
    counts = [len(lengths)] if bounds is None else [len(lengths), len(bounds)]
    head = b"MMIDIDX\0\0" + struct.pack(f"<QB{len(counts)}Q", 1, 8, *counts)
    tables = lengths.astype("i4"), 2 * (ENDS - lengths), np.array(bounds or [], "i8")
    return head + b"".join(table.tobytes() for table in tables)


BYTES = STREAM.astype("u2").tobytes()
PIECES = {f"d-{n:05}-of-00002.bin": BYTES[7001 * n :][: 7001 if n < 2 else None] for n in range(3)}
PIECES["d.idx"] = flat_index(range(71))


@pytest.mark.parametrize(
    ("files", "pattern", "options"),
    [
        (
            {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(STREAM)) + BYTES},
            "",
            {"eos_id": EOT},
        ),
        ({"a.bin": BYTES, "a.idx": flat_index(None)}, "a", {}),
        ({"a.bin": BYTES, "a.idx": flat_index([0])}, "a.bin", {"eos_id": EOT}),
        *[(PIECES, pattern, {}) for pattern in ("", "d", "d.idx", "*.bin")],
        (PIECES | {"d.bin": BYTES}, "", {}),
        (
            {"000_a.ds": BYTES, "000_a.ds.metadata": "gpt2|2\n", "a.ds.metadata": "gpt2|2\n"},
            "",
            {"eos_id": EOT},
        ),
    ],
    ids=range(9),
)
def test_the_neighbours_of_those_formats(files, pattern, options, folder, out, small_tasks):
    data = tfshards.import_tokens(save(folder, files) / pattern, out, workers=1, **options)
    assert documents_of(data) == DOCUMENTS and "warnings" not in data.manifest


def test_a_missing_piece(folder, out):
    save(folder, {name: data for name, data in PIECES.items() if "00001-" not in name})
    with pytest.raises(tfshards.InputError, match="other pieces is cut short"):
        tfshards.import_tokens(folder / "*", out)


@pytest.mark.parametrize(
    ("ids", "right", "wrong"),
    [
        (STREAM, "uint32", "uint16"),
        (STREAM, "uint32", "uint8"),
        (STREAM, "uint64", "uint16"),
        (STREAM, "uint64", "int32"),
        (STREAM * 5, "uint32", "uint16"),
        (STREAM % 4, "uint32", "uint16"),
        (STREAM[:4], "uint32", "uint16"),
        (STREAM % 65, "uint16", "uint8"),
        (STREAM[:5000] % 32_000, "uint16", "uint32"),
        (STREAM, "uint16", "uint8"),
        (STREAM[:500] % 32_000, "uint16", "uint8"),
    ],
    ids=range(11),
)
def test_a_plainly_wrong_dtype_is_refused_with_the_right_one(ids, right, wrong, folder, out):
    ids.astype(right).tofile(folder / "a.bin")
    with pytest.raises(tfshards.InputError, match=f"Pass --dtype={right}"):
        tfshards.import_tokens(folder, out, dtype=wrong, workers=1)
    assert documents_of(tfshards.import_tokens(folder, out, dtype=right, workers=1)) == [[*ids]]


def between(ids, separator):
    return np.stack([ids, np.full(len(ids), separator)], 1).ravel()


@pytest.mark.parametrize(
    "ids",
    [
        STREAM % 4,
        between(STREAM, 11),
        np.append(between(STREAM, 0), STREAM),
        0 * STREAM,
        STREAM[:1],
    ],
    ids=range(5),
)
def test_unusual_ids_of_the_right_dtype_are_taken(ids, folder, out):
    ids.astype("u2").tofile(folder / "a.bin")
    assert documents_of(tfshards.import_tokens(folder, out, dtype="uint16", workers=1)) == [[*ids]]


@pytest.mark.parametrize("letters", [range(32, 127), range(0x410, 0x450), range(0x4E00, 0x9000)])
def test_the_bytes_of_text_are_taken_as_uint8(letters, folder, out):
    content = "".join(chr(letters[n % len(letters)]) for n in STREAM[:9000]).encode()
    (folder / "a.bin").write_bytes(content)
    data = tfshards.import_tokens(folder, out, dtype="uint8", workers=1)
    assert documents_of(data) == [[*content]]


def test_a_header_settles_the_dtype(folder, out):
    np.save(folder / "a.npy", ids := between(STREAM, 0).astype("u2"))
    assert documents_of(tfshards.import_tokens(folder, out, dtype="uint16", workers=1)) == [[*ids]]


def test_a_dtype_must_hold_the_tokenizers_ordinary_ids(folder, tmp_path, out):
    (folder / "a.bin").write_bytes(b"Some text.")
    with pytest.raises(tfshards.InputError, match=r"holds uint8, .* up to 50,256"):
        tfshards.import_tokens(folder, out, dtype="uint8", tokenizer="gpt2")
    tokenizer = byte_tokenizer(tmp_path / "tokenizer")  # Its special tokens begin at 256.
    data = tfshards.import_tokens(folder, out, dtype="uint8", tokenizer=tokenizer, workers=1)
    assert tfshards.head(data) == ["Some text."]


def test_a_file_that_a_shell_names_with_its_index_is_read_once(folder, out):
    megatron(folder)
    assert documents_of(tfshards.import_tokens(sorted(folder.iterdir()), out)) == DOCUMENTS


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    chat = chat_dataset(folder, conversations(20))
    np.save(folder / "a.npy", STREAM * 3)
    return {
        "plain": tfshards.import_tokens(folder / "a.npy", folder / "plain", eos_id=3 * EOT),
        "chat": chat,
        "packs": tfshards.pack(chat, folder / "packs", seq_len=256, workers=1),
    }


@pytest.mark.parametrize("to", ["npy", "memmap"])
@pytest.mark.parametrize("kind", ["plain", "chat", "packs"])
def test_an_export_comes_back(kind, to, originals, small_tasks, folder, out):
    data = originals[kind]
    files = tfshards.export(data, folder, to=to, workers=1)
    for inputs in (folder, folder / "*", files, files[0], files[1]):
        back = tfshards.import_tokens(inputs, out, workers=1, overwrite=True)
        assert back.manifest["shards"] == data.manifest["shards"] and back.schema == data.schema
    assert masked(back) == masked(data)


def test_exports_with_and_without_a_mask_are_joined(originals, folder, out):
    for kind in ("chat", "plain"):
        tfshards.export(originals[kind], folder / kind, to="npy", workers=1)
    (folder / "chat/export.json").unlink()
    data = tfshards.import_tokens(folder, out, workers=1)
    assert masked(data) == masked(originals["chat"]) + masked(originals["plain"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "loss_mask.bin").unlink(), "loss_mask.bin is missing"),
        (lambda f: (f / "document_starts.bin").unlink(), "document_starts.bin is missing"),
        (lambda f: (f / "text.bin").unlink(), "holds no ids"),
        (lambda f: (f / "export.json").unlink(), "gives their length"),
        (lambda f: cut(f / "document_starts.bin", 8), "cut short"),
        (lambda f: np.save(f / "a.npy", STREAM), "not both packs"),
    ],
)
def test_an_export_that_cannot_come_back(change, message, originals, folder, out):
    tfshards.export(originals["packs"], folder, to="memmap", workers=1)
    change(folder)
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.import_tokens(folder, out, dtype="uint16")


def test_of_exported_rows_only_one_column_is_a_stream(tmp_path, folder, out):
    rows = tfshards.write([{"text": ids} for ids in DOCUMENTS], tmp_path / "rows", workers=1)
    tfshards.export(rows, folder, to="npy", workers=1)
    for inputs in (folder, folder / "text.offsets.npy"):
        with pytest.raises(tfshards.InputError, match="is an export of rows"):
            tfshards.import_tokens(inputs, out)
    assert documents_of(tfshards.import_tokens(folder / "text.npy", out, eos_id=EOT)) == DOCUMENTS


def test_an_export_holds_the_larger_ids_of_an_append(folder, tmp_path, out):
    for name, ids in {"a.npy": np.uint16([1, 2]), "b.npy": np.uint32([70_000])}.items():
        np.save(folder / name, ids)
        tfshards.import_tokens(folder, out, append=True, workers=1)
    path, _ = tfshards.export(out, tmp_path / "back", to="npy", workers=1)
    assert np.load(path).tolist() == [1, 2, 70_000]
