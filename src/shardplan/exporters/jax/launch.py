"""A program as a differentiable function of whole arrays."""

from collections.abc import Sequence
from typing import Any

from shardplan.exporters.jax.passes import Passes
from shardplan.exporters.jax.program import Program
from shardplan.exporters.jax.specs import entries
from shardplan.importers.extras import require
from shardplan.importers.jax.variables import Variable, in_order

jax = require("jax", "jax", "to_jax")


class Launcher:
    """Each pass is one `shard_map`, so XLA adds no collective of its own inside it."""

    def __init__(self, program: Program, mesh: Any) -> None:
        self._program, self._mesh = program, mesh
        self.specs = [
            jax.P(*entries(each.whole_layout, len(each.variable.shape), program.mesh))
            for each in program.arguments
        ]
        self._outputs = [
            jax.P(*entries(each.home, len(each.shape), program.mesh)) for each in program.outputs
        ]
        self._kept = jax.P(mesh.axis_names)  # each device has a row of its own
        self._run = jax.custom_vjp(self._without_gradients)
        self._run.defvjp(self._forward, lambda pull, own: pull(own), symbolic_zeros=True)

    def __call__(self, *arrays: Any) -> Any:
        """The outputs, from the function's own arguments."""
        variables = [each.variable for each in self._program.arguments]
        known: dict[Variable, Any] = dict(zip(variables, arrays, strict=False))
        for variable in in_order(variables, lambda each: () if each in known else each.inputs):
            if variable not in known and (own := variable.equation):
                made = own.function(*map(known.get, own.inputs), **own.params)
                known.update(zip(own.results, made, strict=True))
            known.setdefault(variable, variable.array)
        return self._run(*map(known.get, variables))

    def _mapped(self, function: Any, given: Any, returned: Any) -> Any:
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=given, out_specs=returned, check_vma=False
        )

    def _without_gradients(self, *arrays: Any) -> Any:
        def forward(shards: list[Any]) -> Any:
            return Passes(self._program).forward(shards)[0]

        return self._mapped(forward, (self.specs,), self._outputs)(list(arrays))

    def _forward(self, *arguments: Any) -> tuple[Any, Any]:
        varied = [number for number, each in enumerate(arguments) if each.perturbed]
        passes = Passes(self._program, varied)

        def forward(shards: list[Any]) -> tuple[Any, Any]:
            outputs, kept = passes.forward(shards)
            return outputs, jax.tree.map(lambda x: jax.numpy.asarray(x)[None], kept)

        def backward(kept: Any, gradients: list[Any]) -> Any:
            return passes.backward(jax.tree.map(lambda x: x[0], kept), gradients)

        def pull(kept: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
            given = [None if _is_zero(each) else each for each in gradients]
            specs = [self.specs[number] for number in varied]
            found = self._mapped(backward, (self._kept, self._outputs), specs)(kept, given)
            return tuple(map(dict(zip(varied, found, strict=True)).get, range(len(self.specs))))

        mapped = self._mapped(forward, (self.specs,), (self._outputs, self._kept))
        outputs, kept = mapped([each.value for each in arguments])
        return outputs, jax.tree_util.Partial(pull, kept)


def _is_zero(gradient: Any) -> bool:
    is_symbolic = isinstance(gradient, jax.custom_derivatives.SymbolicZero)
    return is_symbolic or gradient.dtype == jax.dtypes.float0
