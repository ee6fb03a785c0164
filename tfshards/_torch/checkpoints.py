"""The plan and the position in a trainer's checkpoint."""

import json
from pathlib import Path

from tfshards._base.errors import OptionError
from tfshards._plan.continuing import first_difference
from tfshards._plan.epochs import Position
from tfshards._plan.plan import Plan

_PLAN, _POSITION = "tfshards-plan.json", "tfshards-position.json"


def save(folder: Path, plan: Plan, position: Position) -> None:
    plan.save(folder / _PLAN, overwrite=True)
    (folder / _POSITION).write_text(json.dumps(position._asdict()) + "\n")


def load(folder: Path, plan: Plan) -> tuple[Position, Plan]:
    """Returns a checkpoint's position and plan, if `plan` gives the steps that led up to it."""
    if not (state := folder / "trainer_state.json").exists():
        raise OptionError(
            f"{folder} has no {state.name}, so it is no checkpoint, or was not saved to its end. "
            "Resume from a whole one."
        )
    step = json.loads(state.read_text())["global_step"]
    if not (path := folder / _PLAN).exists():
        raise OptionError(
            f"{folder} holds no plan, so nothing shows what it was trained on. If its {step:,} "
            f"updates were this plan's first steps, call plan.save({str(path)!r}). To begin a new "
            "run from its weights, load it as the model instead."
        )
    own = Plan._load(path, plan._datasets.values())
    if (first := first_difference(own, plan)) < step:
        raise OptionError(
            f"The {step:,} steps of {folder} came from another plan, which differs from step "
            f"{first:,} on: in its settings or changes, or because a dataset has grown. Pass "
            f"tfshards.Plan.load({str(path)!r}) as train_dataset, with any new changes from step "
            f"{step:,} on."
        )
    if not (folder / _POSITION).exists():
        return Position(step), own
    return Position(step, json.loads((folder / _POSITION).read_text())["endings"]), own
