"""Tiny models and datasets for PyTorch's trainers, and a plain loop to compare them with."""

import huggingface_hub.constants
import lightning
import numpy as np
import torch
import transformers
import trl

import tfshards
from tests.support import chat

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # Or TRL would report each trainer.
RATE, BETA = 0.05, 0.1
KINDS = {
    "Trainer": (transformers.Trainer, transformers.TrainingArguments),
    "SFT": (trl.SFTTrainer, trl.SFTConfig),
    "DPO": (trl.DPOTrainer, trl.DPOConfig),
    "KTO": (trl.KTOTrainer, trl.KTOConfig),
}
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 259}
WIDER = {"intermediate_size": 16, "num_key_value_heads": 2}
MODELS = {
    "Llama": WIDER,
    "GPT2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "OPT": {"ffn_dim": 16, "dropout": 0},
    "Bloom": {},
    "Lfm2": WIDER | {"layer_types": ["conv", "full_attention"]},
    "Qwen3_5Text": WIDER | {"layer_types": ["linear_attention", "full_attention"]},
}
QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
QUIET["accelerator"] = "cpu"


class Noting(lightning.LightningModule):
    """Notes its batches. If it `estimates`, Lightning starts its loader before the loop resumes."""

    def __init__(self, estimates=False):
        super().__init__()
        self.weight, self.seen, self.estimates = torch.nn.Parameter(torch.zeros(())), [], estimates

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.weight * 2

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches == 8
        return torch.optim.SGD(self.parameters(), 0.1)


def starts(batch, seed):
    return batch["example_start"]


def tiny(name="Llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{name}Config")(**SIZES | MODELS[name] | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def write_datasets(folder):
    """Writes 21 examples for each kind of trainer, and about as many packs."""
    rng = np.random.default_rng(0)

    def ids(length=None):
        return rng.integers(0, 256, length or rng.integers(2, 9))

    def masked():
        own = ids()
        return {"input_ids": own, "loss_mask": np.arange(len(own)) >= rng.integers(1, len(own))}

    makers = {
        "rows": masked,
        "pairs": lambda: {"prompt_ids": ids(), "chosen_ids": ids(), "rejected_ids": ids()},
        "rated": lambda: {"prompt_ids": ids(), "completion_ids": ids(), "label": ids()[0] > 99},
    }
    for name, make in makers.items():
        tfshards.write([make() for _ in range(21)], folder / name, workers=1)
    talks = [each[:2] for each in chat.conversations(43, words=3)]
    tfshards.pack(chat.chat_dataset(folder, talks), folder / "packs", seq_len=96, workers=1)
    return folder


def trainer_for(kind, plan, out, folder, model=None, own=(), **settings):
    """Returns a trainer that does plain SGD. `own` are its arguments that are not settings."""
    base, config = KINDS[kind]
    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    plain |= {"max_grad_norm": 0, "logging_steps": 1, "disable_tqdm": True, "save_strategy": "no"}
    plain |= {"use_cpu": True, "bf16": False}
    options = {"processing_class": transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")}
    if kind != "Trainer":
        plain |= {"pad_to_multiple_of": None, "gradient_checkpointing": False}
    if kind in ("DPO", "KTO"):
        options["ref_model"] = tiny(seed=1)

    class Trainer(tfshards.torch.PlanMixin, base):
        pass

    args = config(str(out), **plain | settings)
    return Trainer(model or tiny(), args=args, train_dataset=plan, **options | dict(own))


def examples_of(path):
    """Returns each row, or each pack's conversations, as a list of dicts."""
    data = tfshards.open(path)
    if "chat" in str(path) or "packs" in str(path):
        found = []
        for batch in tfshards.numpy.eval_batches(data, global_batch_size=1):
            ids, segments = batch["inputs"][0], batch["segment_ids"][0]
            mask, numbers = np.roll(batch["weights"][0], 1) > 0, np.unique(segments[segments > 0])
            parts = (segments == number for number in numbers)
            found.append([{"input_ids": ids[own], "loss_mask": mask[own]} for own in parts])
        return found
    batches = tfshards.numpy.eval_batches(data, global_batch_size=1)
    return [[{name: values[0] for name, values in batch.items()}] for batch in batches]


def log_probs(model, ids):
    ids = torch.tensor(np.array(ids)).long()
    return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


def plain_loss(model, rows):
    """The loss of some examples, from the papers' formulas, with one forward pass for each."""
    if "input_ids" in rows[0]:
        parts = [log_probs(model, e["input_ids"])[e["loss_mask"][1:].tolist()] for e in rows]
        return -torch.cat(parts).mean()
    reference = tiny(seed=1)

    def gain(row, answer):
        ids = [*row["prompt_ids"], *answer]
        return (log_probs(model, ids) - log_probs(reference, ids).detach())[-len(answer) :].sum()

    if "chosen_ids" in rows[0]:
        margins = [gain(row, row["chosen_ids"]) - gain(row, row["rejected_ids"]) for row in rows]
        return -torch.nn.functional.logsigmoid(BETA * torch.stack(margins)).mean()
    others = [gain(row, rows[n - 1]["completion_ids"]) for n, row in enumerate(rows)]
    kl = torch.stack(others).mean().detach().clamp(min=0)
    gains = [(gain(e, e["completion_ids"]) - kl) * (1 if e["label"] else -1) for e in rows]
    return (1 - torch.sigmoid(BETA * torch.stack(gains))).mean()


def plain_loop(model, path, batches):
    """Trains on batches of examples' numbers, and returns each step's loss."""
    examples, losses = examples_of(path), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for numbers in batches:
        optimizer.zero_grad()
        (loss := plain_loss(model, [each for n in numbers for each in examples[n]])).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def numbers_at(plan, step):
    return [each.start // (each.stop - each.start) for each in plan.examples(step)]


def losses_of(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def assert_same_weights(found, expected, tolerance=2e-6):
    found, expected = (getattr(e, "state_dict", lambda e=e: e)() for e in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
