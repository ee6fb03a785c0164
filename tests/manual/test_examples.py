"""The `sh` and `python` blocks of each page of the manual, in order, in a folder of inputs."""

import doctest
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import tfshards
from tests.support import s3, user
from tests.support.chat import CHATML, talk, write_lines
from tests.support.datasets import write_files
from tests.support.tables import save
from tfshards._cli.commands import COMMANDS
from tfshards._inputs.compression import zstd

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^```(sh|python|output)\n(.*?)^```", re.M | re.S)
OWN_EXTRAS = ("scaling", "storage")  # The user's environment has neither Beam nor s3fs.
WITH_TORCH = ("numpy-and-pytorch", "fine-tuning")
OUTPUT_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PLUGIN = """
mindrecord_schema = {"label": {"type": "int32"}}
def mindrecord_task_number():
    return 2
def mindrecord_dict_data(task_id):
    yield from ({"label": n} for n in range(5))
"""
MAXTEXT_CHECK = """
import types
sizes = {"global_batch_size_to_load": 16, "global_batch_size_to_train_on": 16}
config = types.SimpleNamespace(max_target_length=128, **sizes)
batch = next(iter(maxtext_batches(plan, config, start_step=3)))
assert {(each.shape, each.dtype.name) for each in batch.values()} == {((16, 128), "int32")}
stream = tfshards.open("data/train").tokens()
assert (batch["targets"] == [stream[e.start + 1 : e.stop + 1] for e in plan.examples(3)]).all()
assert batch["targets_segmentation"].all() and (batch["targets"] == 50256).any()
"""
PEERS_CHECK = """
import grain, torch
serialized = next(iter(grain.experimental.TFRecordIterDataset(data.files[0])))
assert serialized == open(data.files[0], "rb").read()[12 : 12 + len(serialized)] != b""
stacked = lambda rows: torch.stack([torch.tensor(row["text"]) for row in rows])
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, collate_fn=stacked)
assert next(iter(loader)).shape == (4, 2049)
"""


def write_text(folder):
    """The text is fixed, so that a page can show exactly what a command prints."""
    text = "\n\n".join(
        " ".join(f"{n} times {m} is {n * m}." for m in range(1, 4 + n % 17)) for n in range(1, 801)
    )
    (folder / "corpus/book.txt").write_text(text)
    lines = "".join(json.dumps({"text": each}) + "\n" for each in text.split("\n\n"))
    (folder / "corpus/a.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
    pages = (
        {"id": n, "url": f"https://example.org/{n}", "text": each}
        for n, each in enumerate(text.split("\n\n")[:200])
    )
    save(folder, {"crawl/pages.jsonl": "".join(json.dumps(each) + "\n" for each in pages)})
    scored = (
        {"text": each, "lang": ["en", "de"][n % 2], "score": n % 100 / 100, "url": f"page/{n}"}
        for n, each in enumerate(text.split("\n\n")[:600])
    )
    write_lines(folder / "scored.jsonl", scored)
    write_lines(folder / "test.jsonl", [{"text": "77 times 3 is 231. 77 times 4 is 308."}])
    sums = (talk(f"What is {n} + {n}?", f"It is {2 * n}.") for n in range(40))
    write_lines(folder / "chats.jsonl", ({"messages": each} for each in sums))
    pairs = (
        {"id": n, "prompt": f"What is {n} + {n}?", "chosen": f"It is {2 * n}.", "rejected": "No."}
        for n in range(40)
    )
    write_lines(folder / "pairs.jsonl", pairs)
    (folder / "chat.jinja").write_text(CHATML)
    for name in ("train", "code"):
        tfshards.tokenize(folder / "corpus", folder / "data" / name, workers=1)


def write_arrays(folder):
    ones = np.ones((40, 128), np.int32)
    with h5py.File(folder / "hdf5/a.hdf5", "w") as file:
        file.update(dict.fromkeys(["input_ids", "input_mask", "segment_ids"], ones))
        file.update(dict.fromkeys(["masked_lm_positions", "masked_lm_ids"], ones[:, :20]))
        file["next_sentence_labels"] = ones[:, 0]
    np.save(folder / "arrays/x0.npy", ones)
    ones[:, 0].tofile(folder / "arrays/y.bin")
    np.array([1, 2, 50256] * 9, np.uint16).tofile(folder / "train.bin")
    for subset in range(2):
        np.ones((9, 8), np.float32).tofile(folder / f"knn/dstore.subset.{subset}_keys.npy")
        np.arange(9).tofile(folder / f"knn/dstore.subset.{subset}_vals.npy")


def write_rows(folder):
    write_files(folder / "bert", [{"input_ids": np.arange(128)}] * 9, [9])
    write_files(folder / "neo", [{"text": np.arange(99)}] * 9, [9], name="{}.tfrecords")
    reviews = "text,label,stars\nA fine film.,1,4.5\nToo long.,0,2\n"
    save(folder, {"reviews.csv": reviews, "photos/cat/1.jpg": "a", "photos/dog/1.jpg": "b"})
    (folder / "my_plugin/mr_api.py").write_text(PLUGIN)
    mention = np.eye(16, dtype=int)[3]
    names = ("span_starts", "span_ends", "mention_mask", "mention_ids")
    same = {"text_mask": np.ones(16, int), **{f"dense_{name}": mention for name in names}}
    rows = ({"text_ids": np.arange(16) + 1000 + n, **same} for n in range(32))
    tfshards.write(rows, folder / "data/passages", workers=1)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name in ("corpus", "hdf5", "arrays", "knn", "my_plugin", "raw"):
        (folder / name).mkdir()
    for write in (write_text, write_arrays, write_rows):
        write(folder)
    return folder


@pytest.fixture
def folder(inputs, tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    return shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)


def run_blocks(blocks, folder, python):
    """In one Python process, so that a block sees the names of those before it.

    An `output` block is all that the block before it prints. In it, `...` stands for any text.
    """
    script = ["import subprocess, tfshards"]
    for language, code in blocks:
        shell = f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
        script += [{"python": code, "sh": shell}.get(language, ""), "print(end='\\0', flush=True)"]
    script.append("if 'batches' in dir(): next(iter(batches))")
    (folder / "page.py").write_text("\n".join(script))
    options = {"cwd": folder, "env": user.environment(python), "capture_output": True, "text": True}
    done = subprocess.run([python, "page.py"], timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    printed = done.stdout.replace(f"{folder}/", "").split("\0")
    for (language, shown), found in zip(blocks[1:], printed, strict=False):
        if language == "output":
            assert doctest.OutputChecker().check_output(shown, found, OUTPUT_FLAGS), found


@pytest.mark.parametrize("page", [n for n, path in PAGES.items() if BLOCK.search(path.read_text())])
def test_the_examples_of_a_page_run(page, folder, request):
    blocks = BLOCK.findall(PAGES[page].read_text())
    if page in ("README", "tokenize"):
        shutil.rmtree(folder / "data/train")
    if page == "hand-offs" and not user.WHEEL:
        pytest.skip("needs the trainers that tools/user_env.sh installs")
    if page == "hand-offs":
        blocks.append(("python", MAXTEXT_CHECK + PEERS_CHECK))
    if page in WITH_TORCH and not user.TORCH_PYTHON:
        pytest.skip("needs the environment that tools/torch_env.sh makes")
    if page == "storage":
        request.getfixturevalue("bucket")
        s3.wait_for_bucket("s3://bucket")
    python = dict.fromkeys(WITH_TORCH, user.TORCH_PYTHON) | dict.fromkeys(
        OWN_EXTRAS, sys.executable
    )
    run_blocks(blocks, folder, python.get(page, user.PYTHON))


def test_the_example_in_each_commands_help_runs(folder):
    for name in ("wiki", "books"):
        shutil.copytree(folder / "data/code", folder / "data" / name)
    shutil.rmtree(folder / "data/train")
    plan = tfshards.Plan(folder / "data/code", global_batch_size=2, seq_len=8, seed=0)
    plan.save(folder / "plan.json")
    lines = (f"tfshards {each.name} {each.example}" for each in COMMANDS.values())
    run_blocks([("sh", "\n".join(lines))], folder, user.PYTHON)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}

    text = re.sub(r"(?s)```.*?```", "", PAGES[page].read_text())
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert (
        page in ("README", "CONTRIBUTING", "CHANGELOG")
        or f"docs/{page}.md" in PAGES["README"].read_text()
    )
