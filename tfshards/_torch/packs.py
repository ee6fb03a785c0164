"""Finds a form of input in which a model keeps the documents of a pack apart."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tfshards._base.errors import OptionError

Inputs = dict[str, Any]
Form = Callable[[Inputs], Inputs]

_LENGTH = 8  # Of each document in the probe.
_ROUNDING = 1e-6


def _with_positions(inputs: Inputs) -> Inputs:
    """Masked attention finds the documents from `position_ids`, but only if it has no cache."""
    return inputs | {"use_cache": False}


def _as_one_row(inputs: Inputs) -> Inputs:
    """Flash attention and the kernels of recurrent layers want one row, and its boundaries."""
    row = {name: values.reshape(1, -1) for name, values in inputs.items()}
    is_first = row["position_ids"] == 0
    bounds = torch.nn.functional.pad(is_first[0].nonzero()[:, 0], (0, 1), value=is_first.numel())
    row["seq_idx"] = (is_first.cumsum(1) - 1).int()
    row["cu_seq_lens_q"] = row["cu_seq_lens_k"] = bounds.int()
    row["max_length_q"] = row["max_length_k"] = int(bounds.diff().max())
    return _with_positions(row)


def form_for(model: torch.nn.Module, wrapped: torch.nn.Module, device: torch.device) -> Form:
    """Returns the first form that keeps documents apart. The model is run as `wrapped`."""
    parameters = inspect.signature(model.forward).parameters
    forms: list[Form] = []
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        forms = [_with_positions, _as_one_row]
    elif "position_ids" in parameters:
        forms = [_with_positions if "use_cache" in parameters else dict]
    modes, said = {each: each.training for each in wrapped.modules()}, ""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if forms and (form := _first_without_leak(wrapped.eval(), forms, device)):
                return form
    except ValueError as error:  # It may know that it lacks the kernels for this.
        said = f" Given their boundaries, it says: {error}"
    finally:
        for each, mode in modes.items():
            each.training = mode
    raise OptionError(
        f"{type(model).__name__} does not keep the documents of a row apart. Train it on one "
        "conversation to a row, from `tokenize-chat --as_rows`, or for plain text on a dataset "
        f"that is not packed.{said}"
    )


def _first_without_leak(
    model: torch.nn.Module, forms: list[Form], device: torch.device
) -> Form | None:
    """Returns a form in which the logits of a row's second document ignore its first."""
    one, other, second = torch.arange(1, 3 * _LENGTH + 1, device=device).split(_LENGTH)

    def logits(form: Form, *firsts: torch.Tensor) -> torch.Tensor:
        ids = torch.stack([torch.cat([each, second]) for each in firsts * 2])
        positions = torch.arange(_LENGTH, device=device).repeat(len(ids), 2)
        found = model(**form({"input_ids": ids, "position_ids": positions}))["logits"]
        return found.reshape(*ids.shape, -1)[:, _LENGTH:].float().nan_to_num(neginf=0)

    # Equal rows show how far rounding alone moves the logits. They must stay rows of their own
    # for that, since in one row a leak would pass for rounding.
    twice = logits(forms[0], one, other)
    noise = (twice[:2] - twice[2:]).abs().max() + _ROUNDING * twice.abs().median()
    for form in forms:
        # The rows swap their first documents, so each expert of a mixture gets as many tokens.
        if (logits(form, one, other) - logits(form, other, one)).abs().max() <= 4 * noise:
            return form
    return None
