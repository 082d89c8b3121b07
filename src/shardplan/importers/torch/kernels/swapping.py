"""While a model is traced, opaque calls stand in for the functions that kernels can replace.

transformers marks those functions as such. Traced as they are written, a recurrence would be a loop
of thousands of operators, and attention with sinks would keep all its scores. Parts of a few models
that have no such mark are restated as operators too. Any kernel that transformers has put in from
its hub is set aside, since a trace can't see what it computes.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from shardplan.importers.torch.kernels import deepseek, llama4
from shardplan.importers.torch.kernels.opaque import opaque

# With any of these, a call carries a state on or keeps packed sequences apart, and stays as it is.
_BEYOND = """initial_state initial_states output_final_state return_final_states cu_seqlens seq_idx
z allow_neg_eigval""".split()
# The models whose attention has no kernel in torch: one has sinks, and the other a cap.
_WITH_OWN_ATTENTION = ("modeling_gpt_oss", "modeling_gemma2")


def _convolution(name: str, x: Tensor, weight: Tensor, bias: Any = None, **given: Any) -> Any:
    if given.get("activation") not in ("silu", "swish") or given.get("dilation", 1) != 1:
        return None
    return opaque("CausalConv", name, {"x": x.mT, "weight": weight, "bias": bias}).mT


def _delta_rule(name: str, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Any:
    if not given.get("use_qk_l2norm_in_kernel"):
        return None
    operands = {"value": value, "query": query, "key": key, "g": given["g"], "beta": given["beta"]}
    return opaque("GatedDeltaRule", name, operands), None


def _scan(name: str, *leading: Tensor, **given: Any) -> Any:
    operands = dict(zip(("x", "dt", "A", "B", "C"), leading, strict=True))
    by_head = {key: given.get(key) for key in ("D", "dt_bias")}
    if not given.get("dt_softplus") or any(each is None for each in by_head.values()):
        return None
    settings = {key: given[key] for key in ("chunk_size", "dt_limit") if key in given}
    return opaque("Mamba2", name, {**operands, **by_head}, **settings)


def _attention(name: str, module: nn.Module, *leading: Tensor, **given: Any) -> Any:
    sinks, softcap = given.get("s_aux"), given.get("softcap")
    if given.get("dropout") or (sinks is None and not softcap):
        return None
    operands = dict(zip(("query", "key", "value", "mask"), leading, strict=True), sinks=sinks)
    settings = {"scaling": given["scaling"], "softcap": softcap}
    return opaque("Attention", name, operands, **settings).transpose(1, 2), None


# Each takes the function's name and then its arguments, and gives None for a call that it leaves.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "eager_attention_forward": _attention,
}


# The stand-ins by model type, and then by the name that they replace in that model's file.
# Each gives None for a call that it leaves as it is.
_RESTATED: dict[str, dict[str, Any]] = deepseek.RESTATED | llama4.RESTATED


@contextmanager
def kernels_swapped(module: nn.Module, *, has_fixed_sizes: bool) -> Iterator[None]:
    """Put the stand-ins in every file of transformers that some part of the module comes from."""
    paths = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    with ExitStack() as swaps:
        for part in _with_hub_kernels(module):
            swaps.callback(vars(part).update, forward=vars(part).pop("forward"))
        for path in (each for each in paths if each.startswith("transformers.models.")):
            file = sys.modules[path]
            stand_ins = {
                name: partial(_if_plain, f"{path}:{name}", _STAND_INS[name])
                for name in vars(file).keys() & _STAND_INS
                if name != "eager_attention_forward" or path.endswith(_WITH_OWN_ATTENTION)
            }
            if has_fixed_sizes:
                stand_ins |= _RESTATED.get(path.rpartition(".modeling_")[2], {})
            for dotted, stand_in in stand_ins.items():
                kind, _, name = dotted.rpartition(".")
                owner = getattr(file, kind) if kind else file
                swaps.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, _swapped(original, stand_in))
        yield


def _with_hub_kernels(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers, and their wrapped functions, whose `forward` is from the `kernels` package.

    `from_pretrained` puts those in by default on a GPU. Their classes' own code computes the same.
    """
    for part in module.modules():
        for each in (part, *vars(part).get("_kernel_funcs", {}).values()):
            if {"_kernel_repo", "forward"} <= vars(each).keys():
                yield each


def _if_plain(name: str, stand_in: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a stand-in, unless the call has one of the arguments that none of them takes."""
    is_plain = all(keywords.get(key) is None or keywords[key] is False for key in _BEYOND)
    return stand_in(name, *arguments, **keywords) if is_plain else None


def _swapped(original: Any, stand_in: Any) -> Any:
    """Return what calls the stand-in, and then the original if the stand-in gives None."""
    if hasattr(original, "get_interface"):  # the table of attention functions
        return SimpleNamespace(
            get_interface=lambda *names: _swapped(original.get_interface(*names), stand_in)
        )

    def swapped(*arguments: Any, **keywords: Any) -> Any:
        made = stand_in(*arguments, **keywords)
        return original(*arguments, **keywords) if made is None else made

    return swapped
