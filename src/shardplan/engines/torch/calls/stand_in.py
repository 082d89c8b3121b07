"""Copies of a module with other tensors in it, such as the fake one that is traced."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from shardplan.engines.torch.calls.images import take_images_by_row
from shardplan.engines.torch.shards.ranks import unobserved
from shardplan.errors import ShardplanError, first_few
from shardplan.graph.rewrites.images import image_tokens
from shardplan.importers.torch.exported import Traced, at_shapes_of, export, trace
from shardplan.result.execution_plan import ExecutionPlan
from shardplan.sizes import Dynamic

_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_TABLES = (*_HOOKS, "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
# transformers' grouped matmul for other types than bfloat16, whose gradients are a matmul's, and
# the calls that stand in for its kernels.
_KNOWN_BACKWARD_PASSES = (
    "GeneratedBackwardFor_transformers_grouped_mm_fallback_default",
    "GeneratedBackwardFor_shardplan_opaque_default",
    "GeneratedBackwardFor_shardplan_stated_default",
)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, with tied ones under their first name."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_with(module: nn.Module, replace: Callable[[str, Tensor], Tensor | None]) -> nn.Module:
    """Copy a module with each tensor replaced. Ties are kept, and the original is untouched."""
    replaced = {id(tensor): replace(name, tensor) for name, tensor in tensors_of(module).items()}
    try:
        return copy.deepcopy(module, replaced)
    except (TypeError, RuntimeError) as error:
        raise ShardplanError(
            f"{type(module).__name__} can't be copied ({error}); remove that attribute first"
        ) from error


def like(old: Tensor, new: Tensor, requires_grad: bool) -> Tensor:
    """Make `new` a parameter if `old` was one."""
    return nn.Parameter(new, requires_grad) if isinstance(old, nn.Parameter) else new


def is_from_transformers(module: nn.Module) -> bool:
    """Say whether a module is a transformers model, with its config and its initialisers."""
    return any(each.__module__ == "transformers.modeling_utils" for each in type(module).__mro__)


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if isinstance(each, _PLAIN)}


def settings_of(module: nn.Module) -> Hashable:
    """Return what a module's code may read besides tensors: modes, plain attributes and hooks."""
    parts = list(module.modules())
    hooks = (key for each in parts[1:] for name in _HOOKS for key in getattr(each, name))
    return *(tuple(_settings(each).items()) for each in parts), *hooks


def _custom_backward_passes(outputs: object) -> list[str]:
    """Return the autograd functions behind some tensors that a trace looks straight through."""
    waiting = [each.grad_fn for each in tree_leaves(outputs) if isinstance(each, Tensor)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (each for each, _ in getattr(node, "next_functions", ()))
    functions = {each._forward_cls for each in seen if hasattr(each, "_forward_cls")}
    names = (each.__name__ for each in functions if each.__module__ != "torch.utils.checkpoint")
    return sorted(name for name in names if name not in _KNOWN_BACKWARD_PASSES)


class StandIn:
    """A copy of a module to trace, with fake parameters and real buffers, which may hold masks."""

    def __init__(self, module: nn.Module, execution: ExecutionPlan, device: torch.device) -> None:
        graph, self._trains = execution.graph, bool(execution.trained)
        self._device, self._mode = device, FakeTensorMode(allow_non_fake_inputs=True)
        self._is_dynamic = any(
            isinstance(n, Dynamic) for x in graph.tensors.values() for n in x.shape
        )
        self.programs: dict[Hashable, Any] = {}  # with symbolic sizes, by all else about a call
        self.signature = inspect.signature(module.forward)
        floats = {model.dtype for model in module.parameters() if model.is_floating_point()}
        self._float = floats.pop() if len(floats) == 1 else None

        def stand_in(name: str, old: Tensor) -> Tensor:
            trained = name in graph.tensors and graph.tensors[name].requires_grad
            is_known = type(old) is Tensor and not old.is_meta  # another stage may keep the buffer
            return old.to(device) if is_known else like(old, self._fake(old, old.dtype), trained)

        with unobserved():
            self._module = copy_with(module, stand_in)
        for model in filter(is_from_transformers, self._module.modules()):
            model.config.use_cache = model.config.get_text_config().use_cache = False  # type: ignore[union-attr, operator]
        if image_tokens(graph):
            take_images_by_row(self._module)

    def _fake(self, old: Tensor, dtype: torch.dtype) -> Tensor:
        with self._mode:
            return torch.empty(old.shape, dtype=dtype, device=self._device)

    def traced(
        self, module: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Traced:
        """Trace a call as it would run with that module's buffers and settings.

        Floats are traced in the module's type. Wider ones, such as timesteps, keep their own if
        the module can take them so, since it may make tables in their type.
        """
        leaves = tree_leaves(given := (arguments, dict(keywords)))
        floats = (x.dtype for x in leaves if isinstance(x, Tensor) and x.is_floating_point())
        if self._float and any(each.itemsize > self._float.itemsize == 2 for each in floats):
            with suppress(ShardplanError):
                return self._traced(module, given, None)
        return self._traced(module, given, self._float)

    def _traced(self, module: nn.Module, given: Any, floats: torch.dtype | None) -> Traced:
        def example(x: Tensor) -> Tensor:
            return self._fake(x, (x.is_floating_point() and floats) or x.dtype)

        with unobserved():
            for fake, real in zip(self._module.modules(), module.modules(), strict=True):
                vars(fake).update(_settings(real))
                if real is not module:
                    vars(fake).update({name: getattr(real, name) for name in _HOOK_TABLES})
                for name, buffer in real._buffers.items():
                    if type(buffer) is Tensor and not (buffer.is_meta or is_fake(buffer)):
                        fake._buffers[name] = buffer.to(self._device)
            arguments, keywords = tree_map_only(Tensor, example, given)
            custom: list[str] = []
            with self._module.register_forward_hook(
                lambda _, __, outputs: custom.extend(_custom_backward_passes(outputs))
            ):
                traced = self._at_any_size(arguments, keywords) if self._is_dynamic else None
                traced = traced or trace(self._module, arguments, keywords, None, {})
        if custom and self._trains:
            raise ShardplanError(
                f"to_torch can't run the custom backward pass of {first_few(custom)}; write it in"
                " plain operators, such as x + (f(x) - x).detach()"
            )
        return traced

    def _at_any_size(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Traced | None:
        """One trace serves all the sizes that the module's code treats alike, if it allows one."""
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        forms = tree_map_only(
            Tensor, lambda x: (x.dtype, [n > 1 for n in x.shape]), (arguments, keywords)
        )
        key = repr(forms), settings_of(self._module)
        if key not in self.programs:
            self.programs[key], shapes = None, torch.export.ShapesCollection()
            for x in tensors:
                shapes[x] = dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO)
            with suppress(ShardplanError):
                given = shapes.dynamic_shapes(self._module, arguments, keywords)
                self.programs[key] = export(self._module, arguments, keywords, given)
        return self.programs[key] and at_shapes_of(self.programs[key], tensors)
