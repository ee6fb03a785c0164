"""Real trainers on tiny random models, against plain loops."""

import collections
import contextlib
import copy
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers
import trl
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tfshards
from tests.support import chat
from tests.torch import two_processes
from tests.torch.trainers import (
    QUIET,
    Noting,
    assert_same_weights,
    examples_of,
    losses_of,
    numbers_at,
    plain_loop,
    plain_loss,
    starts,
    tiny,
    trainer_for,
    write_datasets,
)
from tfshards import OptionError, Plan
from tfshards.torch import PlanMixin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield write_datasets(tmp_path_factory.mktemp("trainers"))
    torch.set_num_threads(threads)


@pytest.fixture
def make(folder, tmp_path):
    def make(kind, source, model=None, own=(), **settings):
        if isinstance(source, str):
            source = Plan(folder / source, global_batch_size=8, seed=0)
        return trainer_for(kind, source, tmp_path / "run", folder, model, own, **settings)

    return make


def without_counts(model):
    model.accepts_loss_kwargs = False  # Its loss is then the mean of each pass.
    return model


GROUPED = {"group_by_length": 3}
MODELS = {"Llama": tiny, "GPT2": lambda: tiny("GPT2"), "means": lambda: without_counts(tiny())}


@pytest.mark.parametrize(
    ("kind", "name", "model", "rows"),
    [
        ("Trainer", "packs", "Llama", 3),
        ("Trainer", "packs", "GPT2", 8),
        ("Trainer", "rows", "GPT2", 2),
        ("Trainer", "rows", "means", 1),
        ("SFT", "packs", "Llama", 8),
        ("SFT", "rows", "Llama", 1),
        ("DPO", "pairs", "Llama", 3),
        ("DPO", "pairs", "Llama", 1),
        ("KTO", "rated", "Llama", 8),
    ],
)
def test_an_epoch_is_a_plain_loop_over_every_example(kind, name, model, rows, make, folder):
    path, plain = folder / name, MODELS[model]()
    sets, examples = {"all": str(path)}, examples_of(path)
    if name != "packs":
        sets["some"] = tfshards.open(path).select(numbers=[1, 4, 9])
    settings = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": 8}
    if kind == "KTO":
        settings["per_device_eval_batch_size"] = len(examples)  # Its KL term is of one pass.
    own = {"eval_dataset": sets}
    trainer = make(kind, name, copy.deepcopy(plain), own, num_train_epochs=1, **settings)
    trainer.train()
    batches = [numbers_at(trainer.train_dataset, n) for n in range(math.ceil(len(examples) / 8))]
    assert sorted(n for each in batches for n in each) == list(range(len(examples)))
    assert losses_of(trainer) == pytest.approx(plain_loop(plain, path, batches), abs=1e-5)
    assert_same_weights(trainer.model, plain)
    assert trainer.state.epoch == 1

    metrics = trainer.evaluate()
    for key, numbers in {"all": range(len(examples)), "some": [1, 4, 9]}.items():
        if key in sets:
            expected = plain_loss(plain, [each for n in numbers for each in examples[n]]).item()
            assert metrics[f"eval_{key}_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("heeds_count", [False, True])
def test_a_loss_of_the_users_own(heeds_count, make, folder):
    trainer = make("Trainer", "rows", max_steps=2, per_device_train_batch_size=3)

    class Own(type(trainer)):
        def compute_loss(self, model, inputs, num_items_in_batch):
            count = {"num_items_in_batch": num_items_in_batch} if heeds_count else {}
            return model(**inputs, **count).loss

    trainer.__class__ = Own
    trainer.train()
    batches = [numbers_at(trainer.train_dataset, step) for step in range(2)]
    expected = plain_loop(plain := tiny(), folder / "rows", batches)
    assert losses_of(trainer) == pytest.approx(expected, abs=1e-5)
    assert_same_weights(trainer.model, plain)


@pytest.mark.parametrize(("kind", "name"), [("SFT", "rows"), ("DPO", "pairs")])
def test_a_plan_that_changes_and_excludes(kind, name, make, folder):
    plan = Plan(folder / name, global_batch_size=2, seed=0, **GROUPED).change(
        2, global_batch_size=5
    )
    excluded = {*numbers_at(plan, 1), numbers_at(plan, 3)[0]}
    plan = plan.exclude(1, folder / name, sorted(excluded)).skip(4, 2)
    (trainer := make(kind, plan, max_steps=6, per_device_train_batch_size=2)).train()
    batches = [[n for n in numbers_at(plan, step) if n not in excluded] for step in range(6)]
    expected = plain_loop(plain := tiny(), folder / name, filter(None, batches))
    assert list(filter(None, losses_of(trainer))) == pytest.approx(expected, abs=1e-5)
    assert_same_weights(trainer.model, plain)


@pytest.fixture(scope="module")
def numbered(folder):
    rows = ({"input_ids": [n // 256, n % 256, *[0] * (n % 5)]} for n in range(601))
    return tfshards.write(rows, folder / "numbered", workers=1)


def numbers_in(passes):
    rows = (row for each in passes if (each["labels"] >= 0).any() for row in each["input_ids"])
    return [int(row[0] * 256 + row[1]) for row in rows]


@pytest.mark.parametrize("options", [{}, {"shuffle": "coarse"}, GROUPED], ids=str)
def test_an_epoch_has_every_example(options, make, numbered):
    plan = Plan(numbered, global_batch_size=128, seed=0, **options)
    found = numbers_in(make("Trainer", plan, num_train_epochs=1).get_train_dataloader())
    assert sorted(found) == list(range(601))
    assert found[:128] == numbers_at(plan, 0)


def test_the_epochs_of_packs_and_of_windows(make, text, tmp_path):
    packs = tfshards.pack(text, tmp_path / "packs", seq_len=32, workers=1)
    for source, options in [(packs, {}), (text, {"seq_len": 32, "max_seq_len": 64})]:
        plan = Plan(source, global_batch_size=64, seed=0, **options)
        own = {"processing_class": None}
        passes = make("Trainer", plan, own=own, num_train_epochs=1).get_train_dataloader()
        found = [row.tolist() for each in passes if each.has_rows for row in each["input_ids"]]
        count = len(packs) if source is packs else (text.num_tokens - 1) // 64 * 2
        assert sorted(found) == sorted(source.tokens()[: count * 32].reshape(-1, 32).tolist())


def test_the_ends_of_epochs(make, folder):
    own, each_epoch = {"eval_dataset": folder / "rows"}, {"eval_strategy": "epoch"}
    for settings, steps in [
        ({"num_train_epochs": 3}, [3, 6, 8]),
        ({"num_train_epochs": 1.5}, [3, 4]),
        ({"max_steps": 7}, [3, 6, 7]),
    ]:
        (trainer := make("Trainer", "rows", own=own, **each_epoch, **settings)).train()
        assert [each["step"] for each in trainer.state.log_history if "eval_loss" in each] == steps
    data = tfshards.open(folder / "rows")
    low = data.select(numbers=range(8))
    plan = Plan({low: 1, ~low: 1}, global_batch_size=4, seed=0)
    assert make("Trainer", plan, num_train_epochs=2).train().global_step == 8


def test_a_resume_is_exact_at_every_step(make, tmp_path):
    def trained(checkpoint=None, **settings):
        model = tiny("GPT2", resid_pdrop=0.3)
        settings |= {"optim": "adamw_torch", "lr_scheduler_type": "linear", "num_train_epochs": 2}
        (trainer := make("Trainer", "rows", model, **settings)).train(checkpoint)
        assert trainer.state.global_step == 6
        return model

    unbroken = trained(save_strategy="steps", save_steps=1)
    for step in range(1, 7):
        resumed = trained(
            str(tmp_path / f"run/checkpoint-{step}"), dataloader_num_workers=step // 5
        )
        assert_same_weights(resumed, unbroken, 0)


def test_a_finished_run_goes_on_for_more_epochs(make, numbered, tmp_path):
    plan, seen = Plan(numbered, global_batch_size=64, seed=0), []

    def note(model, args, inputs):
        seen.extend(numbers_in([inputs]))

    for epochs in (1, 2, 4):
        (model := tiny()).register_forward_pre_hook(note, with_kwargs=True)
        settings = {"save_strategy": "epoch", "per_device_train_batch_size": 64}
        trainer = make("Trainer", plan, model, num_train_epochs=epochs, **settings)
        stop = trainer.train(epochs > 1).global_step
        assert collections.Counter(seen) == dict.fromkeys(range(601), epochs)
    saved = Plan.load(tmp_path / f"run/checkpoint-{stop}/tfshards-plan.json")
    assert [n for step in range(stop) for n in numbers_at(saved, step)] == seen
    assert saved == trainer.train_dataset


def test_a_checkpoint_needs_the_plan_that_led_to_it(make, folder, tmp_path):
    def plan(seed=0):
        return Plan(path, global_batch_size=4, seed=seed)

    def resumed(plan):
        (trainer := make("Trainer", plan, max_steps=4)).train(str(checkpoint))
        return trainer.model

    path, checkpoint = (
        shutil.copytree(folder / "rows", tmp_path / "rows"),
        tmp_path / "run/checkpoint-2",
    )
    (first := make("Trainer", plan(), max_steps=4, save_strategy="steps", save_steps=2)).train()
    resumed(plan().skip(2, 1).exclude(2, path, [0]))
    for other in (plan(1), plan().skip(1, 1), plan().exclude(1, path, [0])):
        with pytest.raises(OptionError, match="came from another plan"):
            resumed(other)
    moved = shutil.copytree(path, tmp_path / "moved")
    assert_same_weights(resumed(Plan(moved, global_batch_size=4, seed=0)), first.model, 0)
    rows = [{k: v for k, v in e[0].items() if k != "weights"} for e in examples_of(path)]
    tfshards.write(rows, path, append=True, workers=1)
    with pytest.raises(OptionError, match=r"has grown\. Pass tfshards\.Plan\.load"):
        resumed(plan())
    assert_same_weights(resumed(saved := checkpoint / "tfshards-plan.json"), first.model, 0)
    kept = Plan.load(saved)
    for each in checkpoint.glob("tfshards-*"):
        each.unlink()
    with pytest.raises(OptionError, match="holds no plan"):
        resumed(kept)
    kept.save(saved)
    assert_same_weights(resumed(kept), first.model, 0)
    (checkpoint / "trainer_state.json").unlink()
    with pytest.raises(OptionError, match="not saved to its end"):
        resumed(kept)


def test_two_processes(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "copy")
    saving = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 3}
    alone = {
        kind: two_processes.trained(kind, folder, folder / f"{kind}-alone", **saving)
        for kind in two_processes.CASES
    }
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, "-m", two_processes.__name__, folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    found = torch.load(folder / "found.pt")
    plan = two_processes.plan_of(folder / "rows").change(3, global_batch_size=6)
    assert found["starts"] == [numbers_at(plan, step) for step in range(1, 5)]
    assert found["Lightning"] == [numbers_at(plan, step) for step in range(3)]
    assert found["Trainer"]["metrics"]["eval_rows"] == 21
    assert math.isfinite(found["KL"]["metrics"]["eval_loss"])
    for kind in two_processes.CASES:
        fewer = two_processes.trained(kind, folder, tmp_path, str(folder / kind / "checkpoint-2"))
        for other in (found[kind], found[kind, "resumed"], found[kind, "more"], fewer):
            assert_same_weights(other["weights"], alone[kind]["weights"])
            losses = (each["metrics"]["eval_loss"] for each in (other, alone[kind]))
            assert next(losses) == pytest.approx(next(losses))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", ["Llama", "GPT2", "OPT", "Bloom", "Lfm2", "Qwen3_5Text"])
def test_packs_go_only_to_a_model_that_keeps_documents_apart(name, bf16, make, folder):
    trainer = make("Trainer", "packs", tiny(name), max_steps=1, use_cache=True, bf16=bf16)
    path = folder / "packs"
    if name in ("Bloom", "Lfm2", "Qwen3_5Text"):
        with pytest.raises(OptionError, match="--as_rows"):
            trainer.train()
        trainer, path = make("Trainer", "rows", tiny(name), max_steps=1), folder / "rows"
    if not bf16:
        trainer.train()
        plain_loop(plain := tiny(name), path, [numbers_at(trainer.train_dataset, 0)])
        assert_same_weights(trainer.model, plain)
    elif path.name == "packs":
        trainer.train()


def test_attention_that_needs_the_boundaries_gets_them(make, folder):
    def by_boundaries(module, query, key, value, mask, cu_seq_lens_q=None, **options):
        sizes = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
        parts = zip(*(each.split(sizes, 2) for each in (query, key, value)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*each, is_causal=True) for each in parts], 2).transpose(1, 2), None

    transformers.AttentionInterface.register("by_boundaries", by_boundaries)
    (model := tiny()).set_attn_implementation("by_boundaries")
    (trainer := make("SFT", "packs", model, max_steps=1)).train()
    plain_loop(plain := tiny(), folder / "packs", [numbers_at(trainer.train_dataset, 0)])
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("Trainer", "rows", {"per_device_train_batch_size": 16}),
        ("Trainer", "rows", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ("Trainer", "rows", {"gradient_accumulation_steps": 9}),
        ("Trainer", "rows", {"train_sampling_strategy": "group_by_length"}),
        ("Trainer", "rows", {"data_seed": 5}),
        ("Trainer", "rows", {"dataloader_drop_last": True}),
        ("Trainer", "rows", {"auto_find_batch_size": True}),
        ("SFT", "rows", {"packing": True}),
        ("SFT", "rows", {"padding_free": True}),
        ("SFT", "rows", {"completion_only_loss": False}),
        ("SFT", "numbered", {"assistant_only_loss": True}),
        ("SFT", "packs", {"max_length": 95}),
        ("DPO", "pairs", {"max_length": 12}),
        ("DPO", "pairs", {"precompute_ref_log_probs": True}),
        ("KTO", "rated", {"precompute_ref_log_probs": True}),
    ],
    ids=str,
)
def test_a_contrary_setting_is_refused_by_name(kind, name, settings, make, numbered):
    with pytest.raises(OptionError, match=next(iter(settings))):
        make(kind, name, **settings)


def test_settings_that_the_data_satisfies(make, tmp_path):
    make("SFT", "packs", packing=True, assistant_only_loss=True, max_length=96, data_seed=0)
    make(
        "DPO", "pairs", max_length=16, per_device_train_batch_size=4, gradient_accumulation_steps=2
    )
    row = {"prompt_ids": [1] * 1100, "chosen_ids": [2], "rejected_ids": [3]}
    plan = Plan(tfshards.write([row], tmp_path / "long", workers=1), global_batch_size=1, seed=0)
    assert next(iter(make("DPO", plan).get_train_dataloader()))["input_ids"].shape == (2, 1101)


def test_other_wrong_wiring(make, folder, tmp_path):
    with pytest.raises(OptionError, match="Name it first"):
        type("Wrong", (trl.SFTTrainer, PlanMixin), {})
    with pytest.raises(OptionError, match="got RewardTrainer"):
        type("Wrong", (PlanMixin, trl.RewardTrainer), {})
    large = Plan(folder / "rows", global_batch_size=20, seed=0)
    with pytest.raises(OptionError, match="16 rows for an update, and the plan gives it 20"):
        make("Trainer", large, per_device_train_batch_size=8, gradient_accumulation_steps=2)
    with pytest.raises(OptionError, match="must be a plan"):
        make("Trainer", folder / "rows")
    with pytest.raises(OptionError, match="--task=preference"):
        make("DPO", "packs")
    with pytest.raises(OptionError, match="--task=rated"):
        make("KTO", "rated", own={"eval_dataset": {"a": folder / "pairs"}})
    with pytest.raises(OptionError, match="pack --seq_len=96"):
        make("SFT", "packs", own={"eval_dataset": folder / "chat"})
    with pytest.raises(OptionError, match="data_collator"):
        make("SFT", "rows", own={"data_collator": transformers.default_data_collator})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 259}
    with pytest.raises(OptionError, match="causal"):
        make("Trainer", "rows", transformers.BertForMaskedLM(transformers.BertConfig(**sizes)))
    with pytest.raises(OptionError, match="sync_ref_model"):
        make("DPO", "pairs", sync_ref_model=True).train(str(tmp_path))


def test_the_tokenizer_is_the_datasets(make, folder, tmp_path):
    other = chat.byte_tokenizer(tmp_path / "other")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(other)).add_tokens(["<pad>"])
    make("SFT", "packs", own={"processing_class": tokenizer})
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_end|>", "<|end|>"))
    tiny().save_pretrained(other)
    model = transformers.AutoModelForCausalLM.from_pretrained(other)
    for tokenizer in (transformers.AutoTokenizer.from_pretrained(other), None):
        with pytest.raises(OptionError, match=r"id 257 is '<\|im_end\|>'"):
            make("Trainer", "packs", model, {"processing_class": tokenizer})


def test_accelerate_on_one_process(folder):
    accelerate.state.AcceleratorState._reset_state(True)
    plan = Plan(folder / "rows", global_batch_size=4, seed=0)

    def prepared(**options):
        batches = tfshards.torch.train_batches(plan, with_ids=True, collate=starts)
        config = accelerate.DataLoaderConfiguration(**options)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return batches, accelerator.prepare(DataLoader(batches, None))

    batches, loader = prepared()
    assert next(iter(loader)).tolist() == numbers_at(plan, 0)
    with pytest.raises(OptionError, match="would skip one"):
        batches.state_dict()
    (_, first), (_, second) = (prepared(use_stateful_dataloader=True) for _ in range(2))
    assert [each.tolist() for _, each in zip(range(2), first, strict=False)][1] == numbers_at(
        plan, 1
    )
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).tolist() == numbers_at(plan, 2)


LOADERS = {
    "bare": lambda batches: batches,
    "plain": lambda batches: DataLoader(batches, None),
    "workers": lambda batches: DataLoader(batches, None, num_workers=2),
    "stateful": lambda batches: StatefulDataLoader(batches, None, num_workers=2),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop_step", [None, 4])
@pytest.mark.parametrize(
    ("loader", "estimates"), [*((each, False) for each in LOADERS), ("bare", True), ("plain", True)]
)
def test_lightning_resumes_at_the_right_step(loader, stop_step, estimates, folder, tmp_path):
    def fit(checkpoint=None, start_step=0, **saving):
        steps = {"start_step": start_step, "stop_step": stop_step}
        batches = tfshards.torch.train_batches(plan, with_ids=True, collate=starts, **steps)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, **saving)
        limit = {"max_epochs": 2} if stop_step else {"max_steps": 8, "max_epochs": 9}
        trainer = lightning.Trainer(callbacks=saver, **limit, **QUIET)
        path = checkpoint and tmp_path / f"{checkpoint}.ckpt"
        trainer.fit(model := Noting(estimates), LOADERS[loader](batches), ckpt_path=path)
        return model.seen

    plan = Plan(folder / "rows", global_batch_size=4, seed=0)
    expected = [numbers_at(plan, step % (stop_step or 8)) for step in range(8)]
    assert fit(filename="{step}", every_n_train_steps=1) == expected
    for step in (3, 4, 5):
        assert fit(f"step={step}", filename="again{step}", every_n_train_steps=1) == expected[step:]
    assert fit("againstep=6") == expected[6:]
    if stop_step:
        fit(filename="{epoch}")
        assert fit("epoch=0") == expected[4:]
        with pytest.raises(OptionError, match="Leave start_step out"):
            fit("step=2", start_step=2)
    elif loader != "stateful":
        assert fit("step=3", start_step=3) == expected[3:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop_step", [None, 4])
def test_lightning_takes_again_the_batch_of_an_exception(stop_step, folder, tmp_path):
    def fit(model, checkpoint=None):
        batches = tfshards.torch.train_batches(
            plan, stop_step=stop_step, with_ids=True, collate=starts
        )
        trainer = lightning.Trainer(max_steps=4, enable_checkpointing=False, **QUIET)
        with contextlib.suppress(ZeroDivisionError):
            trainer.fit(model, batches, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    class Failing(Noting):
        def training_step(self, batch):
            return 1 / 0 if len(self.seen) == 3 else super().training_step(batch)

    plan = Plan(folder / "rows", global_batch_size=4, seed=0)
    fit(Failing())
    fit(model := Noting(), tmp_path / "last.ckpt")
    assert model.seen == [numbers_at(plan, 3)]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_a_plain_loader_beside_one_with_a_state(folder, tmp_path):
    class Both(Noting):
        def training_step(self, batch):
            return super().training_step(torch.stack(batch))

    plan, model = Plan(folder / "rows", global_batch_size=4, seed=0), Both()
    for steps, checkpoint in [(2, None), (4, tmp_path / "last.ckpt")]:
        one, other = (
            tfshards.torch.train_batches(plan, with_ids=True, collate=starts) for _ in "ab"
        )
        trainer = lightning.Trainer(max_steps=steps, enable_checkpointing=False, **QUIET)
        trainer.fit(model, [DataLoader(one, None), other], ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert model.seen == [[numbers_at(plan, step)] * 2 for step in range(4)]


@pytest.mark.filterwarnings("ignore")
def test_lightning_never_starts_an_endless_reader_again(folder, tmp_path):
    def fit(model, checkpoint=None, **settings):
        batches = tfshards.torch.train_batches(plan, with_ids=True, collate=starts)
        trainer = lightning.Trainer(enable_checkpointing=False, **settings, **QUIET)
        trainer.fit(model, DataLoader(batches, None), ckpt_path=checkpoint)
        return trainer

    plan, model = Plan(folder / "rows", global_batch_size=4, seed=0), Noting()
    with pytest.raises(OptionError, match="limit_train_batches=3"):
        fit(model, max_epochs=2, limit_train_batches=3)
    fit(model, max_epochs=1, limit_train_batches=3).save_checkpoint(tmp_path / "last.ckpt")
    fit(model, tmp_path / "last.ckpt", max_steps=5, accumulate_grad_batches=2)
    assert len(model.seen) > 5
    assert model.seen == [numbers_at(plan, step) for step in range(len(model.seen))]


def test_a_batchs_loss_is_that_of_its_documents_one_by_one(text):
    options = {"global_batch_size": 3, "seq_len": 40, "segments": True}
    batch, model = (
        next(iter(tfshards.torch.eval_batches(text, **options))),
        tiny("GPT2", vocab_size=50257).eval(),
    )
    parts = [
        ids[segments == number].long()[None]
        for ids, segments in zip(batch["inputs"], batch["segment_ids"], strict=True)
        for number in segments.unique()
    ]
    losses = [(model(x, labels=x).loss, x.numel() - 1) for x in parts if x.numel() > 1]
    expected = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    found = model(**tfshards.torch.for_transformers(batch), use_cache=False).loss
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)


def test_padding_is_no_label(text):
    options = {"global_batch_size": 7, "seq_len": 1000, "collate": tfshards.torch.for_transformers}
    labels = torch.cat([each["labels"] for each in tfshards.torch.eval_batches(text, **options)])
    predicted = [n for n in range(text.num_tokens) if n % 1000]
    assert labels[:, 1:][labels[:, 1:] >= 0].tolist() == text.tokens()[predicted].tolist()
