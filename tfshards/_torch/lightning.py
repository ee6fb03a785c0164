"""Where a reader must begin, when Lightning resumes a run.

Lightning restores only a loader that has a state, and not even that one if the model has asked for
`estimated_stepping_batches`. But it always asks for the length first, and the reader then seeks.
"""

from types import FrameType
from typing import Any

from tfshards._base.errors import OptionError

FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def step_to_seek(frame: FrameType, reader: Any, steps: range, is_endless: bool) -> int | None:
    """Returns the step to begin at, if a fit loop is about to start a reader that must seek."""
    loop = frame.f_locals.get("self")
    if frame.f_code.co_name != "setup_data" or loop is None or not steps:
        return None
    if loop._combined_loader is getattr(loop._data_fetcher, "_combined_loader", None):
        return None  # The reader has been started.
    if is_endless:
        _check_has_one_epoch(loop.trainer)
    progress, states = loop.epoch_loop.batch_progress.state_dict(), []
    is_restarting = loop.restarting
    if saved := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops"):
        # The loop has not been restored yet, and will give the loader no state.
        progress = saved["fit_loop"]["epoch_loop.batch_progress"]
        epochs = saved["fit_loop"]["epoch_progress"]["current"]
        is_restarting = epochs["ready"] != epochs["processed"] or loop.max_steps != -1
    elif is_restarting:
        states = loop._combined_loader_states_to_load
    if is_endless:
        done = progress["total"]["processed"]
    else:
        done = progress["current"]["processed"] if is_restarting else 0
    if not done or (is_endless and steps.start == done):
        return None
    if steps.start != done:
        # After an exception, a state counts the batch that was never trained on.
        is_cut_short = progress["current"]["ready"] > progress["current"]["processed"]
        # The state of a finished loop would leave the next epoch empty.
        is_finished = not is_endless and progress["is_last_batch"] and not is_cut_short
        if len(loaders := loop._combined_loader.flattened) == 1 and (is_cut_short or is_finished):
            states.clear()
        stateless = (getattr(e, "dataset", None) for e in loaders if not hasattr(e, "state_dict"))
        if is_finished or (states and not any(each is reader for each in stateless)):
            return None
    if steps.start:
        raise OptionError(
            f"Lightning resumes after {done:,} batches, and these begin at start_step="
            f"{steps.start:,}, which may or may not count them. Leave start_step out: the reader "
            "seeks by itself."
        )
    return done % len(steps)


def _check_has_one_epoch(trainer: Any) -> None:
    limit = trainer.limit_train_batches
    if not isinstance(limit, int) or trainer.max_epochs == 1 or trainer.overfit_batches:
        return
    if not 0 <= trainer.max_steps * trainer.accumulate_grad_batches <= limit:
        raise OptionError(
            f"With limit_train_batches={limit}, each of Lightning's epochs would get the same "
            f"batches. Set max_steps and val_check_interval={limit} instead."
        )
