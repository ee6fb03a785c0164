"""Real trainers, stopped and resumed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import tfshards
from tests.support.s3 import HOST, free_ports

PAGE = Path(__file__).parents[2] / "docs/numpy-and-pytorch.md"
DISTRIBUTED = """
import json, sys, torch, tfshards
plan, start, stop = tfshards.Plan.load("plan.json"), int(sys.argv[1]), int(sys.argv[2])
early = tfshards.torch.train_batches(plan)
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64)).double()
if start:
    model.load_state_dict(torch.load(f"{start}.pt"))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
batches = tfshards.torch.train_batches(plan, start_step=start, stop_step=stop, with_ids=True)
for batch in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1):
    logits, targets = parallel(batch["inputs"] % 64), batch["targets"].long() % 64
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets).backward()
    optimizer.step()
    parts = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, batch["example_start"].tolist())
    seen.append(sum(parts, []))
try:
    iter(early)
    is_refused = False
except tfshards.OptionError:
    is_refused = True
assert is_refused == (torch.distributed.get_world_size() > 1)
assert "tensorflow" not in sys.modules
if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), f"{stop}.pt")
    print(json.dumps(seen))
torch.distributed.destroy_process_group()
"""


def test_two_processes_stop_and_one_goes_on(text, tmp_path):
    def torchrun(processes, start, stop):
        flags = [f"--nproc-per-node={processes}", f"--master-port={free_ports(1)[0]}"]
        command = [sys.executable, "-m", "torch.distributed.run", f"--master-addr={HOST}", *flags]
        done = subprocess.run(
            [*command, "train.py", str(start), str(stop)],
            cwd=tmp_path,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1]), torch.load(tmp_path / f"{stop}.pt")

    plan = tfshards.Plan(text, global_batch_size=4, seq_len=8, seed=0)
    (plan := plan.change(3, global_batch_size=6)).save(tmp_path / "plan.json")
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    (first, _), (second, resumed) = torchrun(2, 0, 5), torchrun(1, 5, 9)
    assert first + second == [[each.start for each in plan.examples(step)] for step in range(9)]
    torch.testing.assert_close(resumed, torchrun(1, 0, 9)[1])


def tiny_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_manuals_trainer_resumes_to_the_same_weights(accumulation, text, tmp_path, monkeypatch):
    plan, starts = tfshards.Plan(text, global_batch_size=2, seq_len=16, seed=0), []
    names = {"plan": plan, "tfshards": tfshards, "transformers": transformers}
    exec(re.search(r"class PlanTrainer.*?\n\n\n", PAGE.read_text(), re.S)[0], names)

    def noted(*plan, reader=tfshards.torch.train_batches, **options):
        starts.append(options["start_step"])
        return reader(*plan, **options)

    monkeypatch.setattr(tfshards.torch, "train_batches", noted)
    options = {"max_steps": 6, "save_steps": 4, "learning_rate": 0.01, "ignore_data_skip": True}
    args = transformers.TrainingArguments(
        tmp_path, gradient_accumulation_steps=accumulation, **options
    )
    names["PlanTrainer"](unbroken := tiny_model(), args).train()
    names["PlanTrainer"](resumed := tiny_model(), args).train(str(tmp_path / "checkpoint-4"))
    assert starts == [0, 4 * accumulation]
    assert not torch.equal(unbroken.lm_head.weight, tiny_model().lm_head.weight)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    few = tfshards.tokenize(iter(["One short document."] * 9), tmp_path / "few", workers=1)
    assert names["PlanTrainer"](resumed, args).evaluate(few.path)["eval_loss"] > 0


def test_a_batchs_loss_is_that_of_its_documents_one_by_one(text):
    options = {"global_batch_size": 3, "seq_len": 40, "segments": True}
    batch, model = next(iter(tfshards.torch.eval_batches(text, **options))), tiny_model().eval()
    parts = [
        ids[segments == number].long()[None]
        for ids, segments in zip(batch["inputs"], batch["segment_ids"], strict=True)
        for number in segments.unique()
    ]
    losses = [(model(x, labels=x).loss, x.numel() - 1) for x in parts if x.numel() > 1]
    expected = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    found = model(**tfshards.torch.for_transformers(batch)).loss
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)


def test_padding_is_no_label(text):
    options = {"global_batch_size": 7, "seq_len": 1000, "collate": tfshards.torch.for_transformers}
    labels = torch.cat([each["labels"] for each in tfshards.torch.eval_batches(text, **options)])
    predicted = [n for n in range(text.num_tokens) if n % 1000]
    assert labels[:, 1:][labels[:, 1:] >= 0].tolist() == text.tokens()[predicted].tolist()
