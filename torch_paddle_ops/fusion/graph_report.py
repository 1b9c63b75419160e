"""Describes a rewritten graph for the report, with the names of the model's layers."""

from torch import fx, nn

from .._compat.core import get_operator_namespace, is_operator
from .._compat.tracing import LOCATION
from ..graph.layer_kinds import ACTIVATION_KIND, LAYER_KINDS, NORM_KIND, RUNS_ON_CUDNN, LayerKind
from ..graph.nodes import get_example_value, get_op_name
from ..graph.norm_substitution import FORMULA
from ..graph.op_table import Trait, has_trait
from ..graph.types import MatchResult
from ..nn import NormPReLU
from ..ops.fast_path import has_kernels
from ..ops.norm.activations import ActivationKind
from ..ops.norm.operators import BINDERS, name_arguments
from .report import FusionRecord, FusionStatus, GraphReport, LayerCall, join_names


def _get_kind(node: fx.Node) -> LayerKind | None:
    name = get_op_name(node) if node.op.startswith("call") else ""
    return next((kind for kind in LAYER_KINDS if kind.has_op(name)), None)


def _calls_kernel(node: fx.Node) -> bool:
    """Whether the model itself calls one of this package's operators, which needs no match."""
    is_custom = is_operator(node.target) and get_operator_namespace(node.target) == "paddle_ops"
    return is_custom and has_kernels(get_example_value(node))


class GraphReporter:
    """It is created before the passes run. A node that they replace runs on the kernels."""

    def __init__(self, graph: fx.Graph, module: nn.Module) -> None:
        self._graph, self._module = graph, module
        self._names = {id(submodule): name for name, submodule in module.named_modules()}
        self._kinds = {node: kind for node in graph.nodes if (kind := _get_kind(node))}

    def _get_caller(self, node: fx.Node) -> tuple[str, type]:
        """The name, relative to the captured module, and the class of the innermost module."""
        stack = node.meta.get("nn_module_stack")
        if not stack:
            return "", type(self._module)
        key, (_, cls) = [*stack.items()][-1]
        return self._names.get(int(key.partition("@")[0]), f"<{cls.__name__}>"), cls

    def _get_name(self, node: fx.Node) -> str:
        """A bare function is named after its caller."""
        name, cls = self._get_caller(node)
        is_layer = any(
            base.__module__.startswith("torch.nn.modules.") and "forward" in vars(base)
            for base in cls.__mro__
            if base not in (nn.Module, nn.Sequential)
        )
        return name if is_layer else f"{name}:{get_op_name(node)}"

    def _make_record(self, result: MatchResult) -> FusionRecord:
        status = FusionStatus.FUSED if result.other_nodes else FusionStatus.STANDALONE_KERNEL
        if not (result.has_kernel or _calls_kernel(result.subject)):
            status = FusionStatus.NOT_FUSED
        reason, cause = result.reason, result.cause or result.subject
        if reason and (location := cause.meta.get(LOCATION)):
            reason += f", at {location}"
        layers = tuple(map(self._get_name, result.other_nodes))
        return FusionRecord(self._get_name(result.subject), layers, result.inplace, reason, status)

    def _add_norm_operator(self, report: GraphReport, node: fx.Node) -> None:
        """NormPReLU does the work of its children without calling them."""
        inputs, _, config = BINDERS[node.target](name_arguments)(*node.args, **node.kwargs)
        caller, cls = self._get_caller(node)
        norm = activation = self._get_name(node)
        if issubclass(cls, NormPReLU):
            norm, activation = join_names(caller, "norm"), join_names(caller, "activation")
        has_kernel = _calls_kernel(node)
        report.calls.append(LayerCall(norm, NORM_KIND, has_kernel))
        is_identity = config.activation == ActivationKind.PRELU and config.negative_slope == 1
        if inputs.alpha is not None or not is_identity:
            report.calls.append(LayerCall(activation, ACTIVATION_KIND, has_kernel))
        if inputs.alpha is not None and norm != activation and has_kernel:
            report.records.append(FusionRecord(activation, (norm,), False, "", FusionStatus.FUSED))

    def make_report(self, results: list[MatchResult]) -> GraphReport:
        report = GraphReport([*map(self._make_record, results)], [])
        nodes = set(self._graph.nodes)
        for node, kind in self._kinds.items():
            is_replaced = node not in nodes or _get_kind(node) is not kind
            has_kernel = (is_replaced and not node.meta.get(RUNS_ON_CUDNN)) or _calls_kernel(node)
            report.calls.append(LayerCall(self._get_name(node), kind, has_kernel))
        for result in results:
            for node in result.subject, *result.other_nodes:
                if FORMULA in node.meta:
                    call = LayerCall(self._get_name(node), NORM_KIND, result.has_kernel)
                    report.calls.append(call)
        for node in self._graph.nodes:
            if has_trait(node, Trait.CUSTOM_NORM):
                self._add_norm_operator(report, node)
        return report
