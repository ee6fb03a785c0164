#!/usr/bin/env python3
"""Times `tokenize-chat` beside `datasets.map` and TRL, and `pack` beside TRL's best fit.

$PEERS names a Python that has `transformers`, `datasets`, `trl` and tfshards.
"""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
from measure import BASELINES, TFSHARDS, compare, report, run, run_part

import tfshards

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = [os.environ.get("PEERS", BASELINES[0]), BASELINES[1]]


def conversations(corpus: Path, path: Path, count: int, as_pairs: bool = False) -> Path:
    """One to three exchanges each, cut from the corpus at lengths that are log-normal."""
    with open(corpus / "prose.txt", encoding="utf-8") as file:
        text, rng = file.read(30_000_000), random.Random(0)

    def message(role: str, typical: int) -> dict[str, str]:
        start = rng.randrange(len(text) - 100_000)
        content = text[start : start + int(typical * rng.lognormvariate(0, 0.7))]
        return {"role": role, "content": f"{content}."}

    with open(path, "w") as file:
        for _ in range(count):
            turns = [("user", 100), ("assistant", 550)] * rng.choice([1, 1, 2, 3])
            row = {"messages": (messages := [message(*each) for each in turns])}
            if as_pairs:
                other = [message(*turns[-1])]
                row = {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": other}
            file.write(json.dumps(row) + "\n")
    return path


def templates() -> Path:
    code = "import importlib.metadata as m; print(m.distribution('trl').locate_file('trl'))"
    return Path(
        subprocess.check_output([PEERS[0], "-c", code], text=True).strip(), "chat_templates"
    )


def tokenizing(corpus: Path, out: Path, rounds: int) -> None:
    path, folder = conversations(corpus, out.with_name("chat.jsonl"), 40_000), templates()
    ours = [*TFSHARDS, "tokenize-chat", path, f"--tokenizer={TOKENIZER}", f"--out_dir={out}"]
    tagged = folder / "qwen3_training.jinja"
    cases = {
        "datasets.map": [*PEERS, "chat_map", path, TOKENIZER, tagged, out],
        "with the tag": [*ours, f"--chat_template={tagged}"],
        "with no tag": [*ours, f"--chat_template={folder / 'qwen3.jinja'}"],
    }
    peer, *results = compare(cases, out, rounds).values()
    for name, result in zip(list(cases)[1:], results, strict=True):
        report(f"{name}, times faster than datasets.map", peer.wall / result.wall, least=3)


def pairs(corpus: Path, out: Path, rounds: int) -> None:
    """The times for one pair show how much of each case is only its start."""
    template, walls = templates() / "qwen3.jinja", []
    for count in (1, 16_000):
        path = conversations(corpus, out.with_name("pairs.jsonl"), count, as_pairs=True)
        flags = [f"--tokenizer={TOKENIZER}", f"--chat_template={template}", f"--out_dir={out}"]
        ours = [*TFSHARDS, "tokenize-chat", path, *flags]
        cases = {
            "TRL": [*PEERS, "trl_pairs", path, TOKENIZER, template, out],
            "tokenize-chat": ours,
            "with TRL's tokenizers": [PEERS[0], *ours[1:]],
        }
        print(f"Pairs: {count:,}")
        walls.append(np.array([each.wall for each in compare(cases, out, rounds).values()]))
    for label, (peer, *times) in {"in all": walls[1], "once started": walls[1] - walls[0]}.items():
        for name, seconds in zip(list(cases)[1:], times, strict=True):
            report(f"{name}, times faster than TRL {label}", peer / seconds, least=3)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def filling(corpus: Path, out: Path, rounds: int) -> None:
    path = conversations(corpus, out.with_name("chat.jsonl"), 40_000)
    data = tfshards.tokenize_chat(path, out.with_name("chat"), tokenizer=TOKENIZER)
    seq_len = 4 * data.num_tokens // data.num_documents
    packs = tfshards.pack(data, out, seq_len=seq_len, too_long="truncate")
    full = 1 - packs.manifest["num_padding"] / packs.num_tokens
    report(f"percent full at {seq_len}", 100 * full, least=99.5)
    report("size over the source's", _size(out) / _size(Path(data.path)), most=1.2)
    tfshards.export(data, arrays := out.with_name("arrays"), to="npy")
    lengths = np.diff(np.load(arrays / "document_starts.npy"), append=data.num_tokens)
    np.save(arrays / "lengths.npy", lengths)
    subprocess.run([*PEERS, "trl_pack", arrays / "lengths.npy", str(seq_len)], check=True)


def scaling(corpus: Path, out: Path, rounds: int) -> None:
    """The documents are lines of 1 to 60 words."""
    rng, cases = np.random.default_rng(0), {}
    lines = "".join("a " * count + "\n" for count in rng.integers(1, 61, 1_000_000))
    for millions in (1, 10):
        (path := out.with_name("lines.txt")).write_text(lines * millions)
        folder = out.with_name(f"{millions}M")
        run([*TFSHARDS, "tokenize", path, "--separator=\\n", f"--out_dir={folder}"])
        cases[f"{millions}M"] = [*TFSHARDS, "pack", folder, "--seq_len=128", f"--out_dir={out}"]
    small, large = compare(cases, out, rounds).values()
    report("time for ten times the documents", large.wall / small.wall, most=11)
    report("anonymous MB of any process", large.anonymous_mb, most=1000 / 3)  # There are three.


if __name__ == "__main__":
    run_part(__doc__, tokenizing, pairs, filling, scaling)
