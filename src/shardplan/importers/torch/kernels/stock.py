"""Whether a module is just as transformers made it, so that a stand-in may do its work."""

from torch import nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# These hooks only collect outputs such as the router's logits, which the stand-ins still make.
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"


def is_stock(module: nn.Module, class_name: str) -> bool:
    """Say whether it is of that class of transformers, with no user's hook or own `forward`."""
    kind, hooks = type(module), (x for table in _HOOKS for x in getattr(module, table).values())
    return (
        kind.__name__ == class_name
        and kind.__module__.startswith("transformers.models.")
        and "forward" not in vars(module)
        and all(getattr(hook, "__module__", None) == _OUTPUT_CAPTURING for hook in hooks)
    )
