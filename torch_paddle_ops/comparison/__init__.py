"""compare: benchmarks a model unfused and fused, and restores its state.

`runner` runs each variant on the model itself, and restores a `snapshot` afterwards. `calls` makes
one measured call, `timing` has the timers, and `differences` and `results` hold the outcome.
"""

from typing import TYPE_CHECKING, Any

import torch

from .._model_checks import check_is_module

if TYPE_CHECKING:
    from .results import Comparison


def compare(
    model: torch.nn.Module,
    /,
    *inputs: Any,
    compile: bool = False,
    inplace: bool = False,
    seconds: float = 1.0,
    progress: bool = True,
    **keyword_inputs: Any,
) -> "Comparison":
    """Times `model(*inputs, **keyword_inputs)` unfused and fused. The result prints as a table.

    A step is forward plus backward in the model's current modes, and inference is forward in
    evaluation mode. Both follow the caller's autocast; under no_grad there is only inference.
    `compile=True` adds torch.compile with Inductor, with our backend and, on a GPU, in its
    reduce-overhead mode. `inplace` is passed to `fuse`. Each measurement takes about `seconds`.
    The model, its gradients, the inputs and the random state are unchanged afterwards.
    """
    from .nesting import find_tensors
    from .runner import VARIANTS, run_comparison  # deferred, to keep the package's import fast

    check_is_module("compare", model)
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise ValueError(f"compare: seconds is {seconds!r}; expected a number, 0 or more")
    tensors = find_tensors((inputs, keyword_inputs, *model.parameters())).values()
    names = ["fuse in place" if inplace else "fuse"]
    if compile:
        names += ["compile", "backend", *["reduce-overhead"] * any(t.is_cuda for t in tensors)]
    variants = {name: VARIANTS[name] for name in names}
    return run_comparison(model, inputs, keyword_inputs, variants, seconds, progress)
