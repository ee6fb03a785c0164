"""All that the tests run on two processes. They are forked, so the trainers are imported once."""

import os
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import tfshards
from tests.torch.trainers import QUIET, Noting, starts, trainer_for

# KTO's usual loss has a KL term that depends on which rows share a forward pass.
CASES = {
    "Trainer": ("rows", {}),
    "SFT": ("packs", {}),
    "DPO": ("pairs", {}),
    "KTO": ("rated", {"loss_type": "apo_zero_unpaired"}),
}


def plan_of(path):
    return tfshards.Plan(path, global_batch_size=8, seed=0)


def trained(kind, folder, out, checkpoint=None, **settings):
    name, own = CASES[kind]
    evaluated = {"eval_dataset": folder / name, "compute_metrics": None}
    if kind == "Trainer":
        evaluated["compute_metrics"] = lambda found: {"rows": len(found.predictions)}
    settings = {"num_train_epochs": 1, "per_device_eval_batch_size": 4} | own | settings
    trainer = trainer_for(kind, plan_of(folder / name), out, folder, own=evaluated, **settings)
    trainer.train(checkpoint)
    return {"weights": trainer.model.state_dict(), "metrics": trainer.evaluate()}


def resumed_in_lightning(plan, folder, accelerator):
    """Returns the global batches of a run that stops after two steps, and goes on for one."""
    os.environ["MASTER_PORT"] = "1"  # The processes are joined already, so no port is used.
    model, path = Noting(), folder / "lightning.ckpt"
    for steps, checkpoint in [(2, None), (3, path)]:
        settings = {"devices": 2, "strategy": "ddp", "enable_checkpointing": False}
        trainer = lightning.Trainer(max_steps=steps, **settings, **QUIET)
        batches = tfshards.torch.train_batches(plan, with_ids=True, collate=starts)
        trainer.fit(model, DataLoader(batches, None), ckpt_path=checkpoint)
        trainer.save_checkpoint(path)
    return [accelerator.gather(torch.tensor(each)).tolist() for each in model.seen]


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    plan = plan_of(folder / "rows").change(3, global_batch_size=6)
    early = tfshards.torch.train_batches(plan)
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), rank=rank, world_size=2
    )
    with pytest.raises(tfshards.OptionError, match=r"before torch\.distributed"):
        iter(early)

    batches = tfshards.torch.train_batches(plan, start_step=1, stop_step=5, with_ids=True)
    loader, accelerator = DataLoader(batches, None, num_workers=1), accelerate.Accelerator(cpu=True)
    with pytest.raises(tfshards.OptionError, match=r"out of accelerator\.prepare"):
        list(accelerator.prepare(loader))
    found = {"starts": [accelerator.gather(each["example_start"]).tolist() for each in loader]}

    for kind in CASES:
        saving = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
        found[kind] = trained(kind, folder, folder / kind, **saving)
        torch.distributed.barrier()
        checkpoint = str(folder / kind / "checkpoint-1")
        found[kind, "resumed"] = trained(kind, folder, folder / "resumed", checkpoint)
        checkpoint = str(folder / f"{kind}-alone/checkpoint-2")
        found[kind, "more"] = trained(kind, folder, folder / "resumed", checkpoint)
    found["KL"] = trained("KTO", folder, folder / "resumed", loss_type="kto")
    found["Lightning"] = resumed_in_lightning(plan, folder, accelerator)
    assert "tensorflow" not in sys.modules
    if not rank:
        torch.save(found, folder / "found.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, [Path(sys.argv[1])], 2, start_method="fork")
