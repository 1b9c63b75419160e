"""fuse: runs a model's calls as captured graphs, which `graph.passes` has rewritten.

`module_call` decides how each call runs, and `graph_cache` traces it into a graph with a guard.
"""

from collections.abc import Callable
from functools import cache

import torch

from .._compat.core import CALL_SLOT
from .._model_checks import Model, check_is_module
from .call_slot import FusedCallBase
from .errors import warn_internal_error
from .layers import Outcome  # noqa: F401  # pickles of 0.1.0 name it here
from .report import FusionRecord, FusionReport, FusionStatus

__all__ = ["FusionRecord", "FusionStatus", "fuse"]


@cache
def _import_attach() -> Callable[..., None] | None:
    """It takes seconds, and needs private names that another version of torch may lack."""
    try:
        from .module_call import attach_fused_calls
    except (ImportError, AttributeError) as error:
        warn_internal_error(error)
        return None
    return attach_fused_calls


def fuse(model: Model, inplace: bool = False, *, cuda_graphs: bool = True) -> Model:
    """Makes calls of this model run on fused kernels, and returns it.

    Only speed and memory change; a copy or pickle of the model is unfused. `inplace=True` lets
    a PReLU overwrite its input where that is safe. A call that is bound by host time is replayed as
    a CUDA graph, unless `cuda_graphs` is False. Calls fill in `model.fusion_report`.
    """
    check_is_module("fuse", model)
    attach = _import_attach()
    unfuse(model)
    vars(model)["fusion_report"] = report = FusionReport(model)
    if attach:
        attach(model, report, inplace, cuda_graphs)
    else:
        report.record_result("", "", f"fuse does not support torch {torch.__version__}")
    return model


def unfuse(model: torch.nn.Module) -> None:
    """Removes all that `fuse` has attached to the model and its submodules."""
    for module in model.modules():
        vars(module).pop("fusion_report", None)
        if isinstance(vars(module).get(CALL_SLOT), FusedCallBase):
            del vars(module)[CALL_SLOT]
