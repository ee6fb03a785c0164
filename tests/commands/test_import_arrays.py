"""`import-memmap`, `import-datastore`, and the script that merges datastores."""

import random
from pathlib import Path

import numpy as np
import pytest

import tfshards
from tests.support.rows import assert_same_rows
from tfshards._inputs.files import InputFile
from tfshards._sources.arrays import files as arrays

PRESETS = {"fp32": ("f4", "i8"), "fp16": ("f2", "i2"), "knn-transformers": ("f2", "i4")}


def as_rows(**columns):
    return [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]


def test_columns_from_every_kind_of_file(small_tasks, call, tmp_path, out):
    x = np.random.default_rng(0).random((90, 2, 3)).astype("f4")
    y, words = np.arange(90, dtype="u8") << 57, np.array([f"é{n}" for n in range(90)])
    np.save(tmp_path / "x0.npy", np.asfortranarray(x[:25]))
    np.save(tmp_path / "x1.npy", x[25:50].astype(">f4"))
    x[50:].tofile(tmp_path / "x2.npy")  # No header, whatever its name.
    np.savez(tmp_path / "a.npz", y=y[:7], other=[1])
    np.savez_compressed(tmp_path / "b.npz", y[7:60])
    np.savez_compressed(tmp_path / "c.npz", late=y[60:], words=words)
    inputs = ["x=x?.npy", "y=a.npz", "y=b.npz", "y=c.npz:late", "words=c.npz"]
    call("import-memmap", *inputs, "--dtype=x:float32", "--shape=x:2,3", "--out_dir=out")
    expected = as_rows(x=x, y=y, words=words.tolist())
    assert_same_rows(tfshards.open(out), expected)
    inputs = {
        "x": tmp_path / "x?.npy",
        "y": [tmp_path / name for name in ("a.npz", "b.npz", "c.npz:late")],
    }
    data = tfshards.import_memmap(
        inputs, out, dtype={"x": np.float32}, shape={"x": (2, 3)}, overwrite=True
    )
    assert_same_rows(data, as_rows(x=x, y=y))
    np.savez_compressed(tmp_path / "all.npz", x=np.asfortranarray(x), y=y)
    assert_same_rows(
        tfshards.import_memmap(tmp_path / "all.npz", out, overwrite=True), as_rows(x=x, y=y)
    )


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["x=raw.bin"], {}, r'raw.bin has no header, so the dtype of column "x" cannot be known'),
        (
            ["x=raw.bin"],
            {"dtype": ["x:int32"], "shape": ["x:4"]},
            r'raw.bin: column "x" has 40 bytes.*int32\[4\] \(16 bytes\)',
        ),
        (["x=a.npy", "x=b.npy"], {}, r'"x" is int64\[2\] in .*a.npy, but int64\[3\] in .*b.npy'),
        (["x=a.npy", "y=b.npy"], {}, r'"x" has 5 rows \(.*a.npy\), but "y" has 4'),
        (
            ["x=a.npy"],
            {"dtype": ["x:int8"]},
            r"declared int8\[2\], but the header of .*a.npy says int64\[2\]",
        ),
        (["x=a.npy"], {"dtype": ["z:int8"]}, "must be one of x; got 'z'"),
        (["x=a.npy"], {"shape": ["x:-1"]}, 'shape of "x"'),
        (["a.npy"], {}, "Name the column"),
        (["x=cut.npy"], {}, r"cut.npy is cut short: it has 200 bytes, and int64\[5, 2\] takes 208"),
        (["x=objects.npy"], {}, "pickled Python objects, which are never loaded"),
        (["x=cut.npz"], {}, "cut.npz is cut short"),
    ],
)
def test_bad_arrays(inputs, options, message, monkeypatch, tmp_path, out):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.zeros((5, 2), "i8"))
    np.save("b.npy", np.zeros((4, 3), "i8"))
    np.save("objects.npy", np.array([{}]))
    np.savez("cut.npz", x=np.zeros(9))
    Path("raw.bin").write_bytes(bytes(40))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:200])
    Path("cut.npz").write_bytes(Path("cut.npz").read_bytes()[:-30])
    with pytest.raises(tfshards.Error, match=message):
        tfshards.import_memmap(inputs, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_mutated_headers_are_read_or_refused(kind, tmp_path):
    path, rng, refused = tmp_path / f"a.{kind}", random.Random(0), 0
    (np.save if kind == "npy" else np.savez_compressed)(path, np.arange(12).reshape(4, 3))
    good = path.read_bytes()
    for _ in range(1500):
        content = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(80 if kind == "npy" else len(good))] = rng.choice(
                [*b"(),'-9OUV\\{", rng.randrange(256)]
            )
        path.write_bytes(content)
        file = InputFile(str(path), len(content))
        try:
            for array in (
                [arrays.npy_array(file)]
                if kind == "npy"
                else [arrays.npz_array(file, name) for name in arrays.npz_names(file)]
            ):
                assert sum(map(len, arrays.read_rows(array, 0, array.rows, 3))) == array.rows
        except tfshards.Error:
            refused += 1
    assert 300 < refused < 1500


def store(prefix, rows, preset="fp32", seed=0, width=6):
    rng = np.random.default_rng(seed)
    keys = rng.random((rows, width)).astype(PRESETS[preset][0])
    vals = rng.integers(50_000, size=(rows, 1))
    keys[0, 0] = vals[0] = 0  # Neither makes a row unfilled.
    keys.tofile(f"{prefix}_keys.npy")
    vals.astype(PRESETS[preset][1]).tofile(f"{prefix}_vals.npy")
    return keys, vals


@pytest.mark.parametrize("preset", PRESETS)
def test_a_datastore_comes_back_byte_for_byte(preset, small_tasks, tmp_path, out):
    keys, vals = store(tmp_path / "d", 100, preset)
    data = tfshards.import_datastore(tmp_path / "d", out, preset=preset)
    assert_same_rows(
        data, as_rows(keys=keys, vals=vals.astype(PRESETS[preset][1].replace("i2", "u2")))
    )
    assert data.manifest["noted"] == (
        {"recovered_values": (vals >= 2**15).sum()} if preset == "fp16" else {}
    )
    tfshards.export(data, tmp_path / "back", to="memmap")
    for part in ("keys", "vals"):
        assert (tmp_path / f"back/dstore_{part}.npy").read_bytes() == (
            tmp_path / f"d_{part}.npy"
        ).read_bytes()


def test_unfilled_rows_are_counted_and_dropped_on_request(call, tmp_path, out):
    keys, vals = store(tmp_path / "dstore_gpt2_20_6", 20, "knn-transformers")
    keys[[5, 18, 19]] = 0
    keys.tofile(tmp_path / "dstore_gpt2_20_6_keys.npy")
    assert (
        "Found unfilled rows: 3"
        in call("import-datastore", "dstore_gpt2_20_6", "--out_dir=out").stdout
    )
    assert len(tfshards.open(out)) == 20
    data = tfshards.import_datastore(
        tmp_path / "dstore_gpt2_20_6", out, drop_unfilled=True, overwrite=True
    )
    assert [row["vals"][0] for row in data] == np.delete(vals, [5, 18, 19]).tolist()
    assert data.manifest["skipped"] == {"unfilled_rows": 3}


def test_subsets_by_language(tmp_path, out):
    parts = {
        (lang, n): store(tmp_path / f"d.subset.{lang}.{n}", 1 + n % 3, seed=n)[1]
        for lang in ("de", "en")
        for n in range(11)
    }
    data = tfshards.import_datastore(tmp_path / "d", out, preset="fp32", langs=["en", "de"])
    expected = [
        (lang, value)
        for lang in ("en", "de")
        for n in range(11)
        for value in parts[lang, n].ravel()
    ]
    assert [(row["lang"], row["vals"][0]) for row in data] == expected
    store(tmp_path / "d.subset.de.4", 2, width=5)
    (tmp_path / "d.subset.en.10_vals.npy").unlink()
    for options, message in [
        ({"preset": None}, "sizes cannot tell.*--preset=fp32"),
        ({"langs": ["en"]}, r"d.subset.en.10_vals.npy is missing"),
        ({"langs": ["fr"]}, r"d.subset.fr.0_keys.npy is missing"),
        (
            {"langs": ["de"]},
            r'"keys" is float32\[6\] in .*de.0_keys.npy, but float32\[5\] in .*de.4_keys',
        ),
        ({"dimension": 3}, r'"keys" has 2 rows .*"vals" has 1'),
        ({"dimension": 4}, "24 bytes, which rows of"),
    ]:
        with pytest.raises(tfshards.Error, match=message):
            tfshards.import_datastore(
                tmp_path / "d", tmp_path / "bad", **{"preset": "fp32", **options}
            )


def test_merge_dstores(run, tmp_path, out):
    parts = [store(tmp_path / f"d.subset.{n}", 5, seed=n) for n in range(3)]
    flags = ["--dstore_mmap=d", "--num_datasets=3", "--dimension=6"]
    for start in (0, 1):
        run("merge_dstores.py", *flags, "--size=5", f"--dataset_start={start}", "--out_dir=out")
        keys, vals = (np.concatenate(each) for each in zip(*parts[start:], strict=True))
        assert (tmp_path / "d.subset_keys.npy").read_bytes() == keys.tobytes()
        assert (tmp_path / "d.subset_vals.npy").read_bytes() == vals.tobytes()
        assert_same_rows(tfshards.open(out), as_rows(keys=keys, vals=vals))
    assert "5 rows, but --size is 4" in run("merge_dstores.py", *flags, "--size=4", code=1).stderr
    assert (
        "--langs names 1"
        in run("merge_dstores.py", *flags, "--num_langs=2", "--langs=de", code=2).stderr
    )
    (tmp_path / "d.subset_keys.npy").write_text("mine")
    assert "tfshards did not write it" in run("merge_dstores.py", *flags, code=1).stderr
    assert (tmp_path / "d.subset_keys.npy").read_text() == "mine"
    assert (tmp_path / "d.subset_vals.npy").read_bytes() == vals.tobytes()


def test_only_the_chosen_arrays_of_an_npz_matter(tmp_path, out):
    np.savez(path := tmp_path / "z.npz", a=[1], b=[2], c=[3], meta=3)
    assert len(tfshards.import_memmap([f"x={path}:a", f"x={path}:b"], out)) == 2
    with pytest.raises(tfshards.DatasetError, match="arrays changed"):
        tfshards.import_memmap([f"x={path}:a", f"x={path}:c"], out)


def test_bfloat16_comes_back_from_npy(tmp_path, out):
    data = tfshards.write([{"x": 1.5}], tmp_path / "a", schema={"x": "bfloat16"})
    paths = tfshards.export(data, tmp_path / "b", to="npy")
    assert list(tfshards.import_memmap({"x": paths}, out, dtype={"x": "bfloat16"})) == [{"x": 1.5}]


def test_what_is_no_bare_array_is_not_read_as_one(tmp_path, out):
    for name in ("a.bin", "README.md", "t.bin.gz"):
        (tmp_path / name).write_bytes(bytes(8))
    with pytest.raises(tfshards.InputError, match="endings differ"):
        tfshards.import_memmap({"x": tmp_path}, out, dtype={"x": "int32"})
    with pytest.raises(tfshards.InputError, match="is compressed"):
        tfshards.import_tokens(tmp_path / "t.bin.gz", out, dtype="uint16")
    with pytest.raises(tfshards.OptionError, match=r"eos_id must be .* to 65,535"):
        tfshards.import_tokens(tmp_path / "a.bin", out, dtype="uint16", eos_id=128_001)


@pytest.mark.parametrize(
    ("name", "vals", "preset", "message"),
    [
        ("dstore_gpt2_100_8", "i4", "fp16", "say knn-transformers"),
        ("store", "i2", "fp32", "no token id"),
        ("headed", "i2", "fp16", "has an npy header, but"),
    ],
)
def test_a_preset_that_is_provably_wrong(name, vals, preset, message, tmp_path, out):
    keys, path = np.ones((100, 8), "f2"), tmp_path / f"{name}_keys.npy"
    np.save(path, keys) if name == "headed" else keys.tofile(path)
    np.arange(100, dtype=vals).tofile(tmp_path / f"{name}_vals.npy")
    with pytest.raises(tfshards.InputError, match=message):
        tfshards.import_datastore(tmp_path / name, out, preset=preset)
