"""An operator's strategies on many meshes at once, told apart only by coarse layouts."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.cost import rings
from shardplan.cost.coarse.meshes import IDLE, SUMMED, Meshes, digits_of, mask_of, number_of
from shardplan.cost.operator_prices import OperatorPrices
from shardplan.cost.recipes import AxisUse, Splitting
from shardplan.cost.shards import Shards
from shardplan.layout.layout import PARTIAL, REPLICATED, Layout
from shardplan.sizes import multiple
from shardplan.solver.problem import Indices, Table
from shardplan.step.classify import numbered
from shardplan.step.kinds import OperatorKind
from shardplan.step.step import Step

# What each recipe lets the axes do, by an operator's slots and their roles.
KnownUses = dict[Hashable, dict[Hashable, NDArray[np.bool_]]]


class Operand(NamedTuple):
    """An input or an output, with the digit that splitting each of its dimensions gives."""

    position: int  # as in `Rule.places`: the outputs follow the inputs
    digits: tuple[int, ...]


class Recipes(NamedTuple):
    """Each mesh's recipe, as a number among those that allow different things. Empty if none."""

    distinct: list[tuple[Splitting, tuple[int, ...]]]  # with sizes that stand for its meshes
    numbers: list[int]

    @classmethod
    def of(cls, recipes: Sequence[Splitting], meshes: Meshes, decodes: bool) -> "Recipes":
        """In training, only tensor parallelism depends on how large its axes are."""

        def alike(recipe: Splitting, padded: list[int]) -> tuple[Splitting, tuple[int, ...]]:
            for axis, purpose in enumerate(recipe.purposes, -len(recipe.purposes)):
                if not ("tp" in purpose or decodes):
                    padded[axis] = min(2, padded[axis])
            return recipe, tuple(padded)

        return cls(*numbered(map(alike, recipes, meshes.sizes.T.tolist())))


class Merged(NamedTuple):
    """The strategies that are left once those whose operands lie alike are one.

    The layouts are digits, by operand and then by mesh axis and strategy. An output's gradient lies
    as it does, with any sum finished. Times are by strategy and mesh, and infinite where a mesh
    has no such strategy.
    """

    values: dict[int, Indices]
    gradients: dict[int, Indices]
    ns: Table
    extra_ns: Table  # if it runs again, or in chunks
    most_compute_ns: tuple[Table, Table]  # which traffic may hide behind: forward, and in all


class Strategies:
    """Every way to give each axis a factor, with its prices.

    It lists some that the tables don't have, such as those that an engine or a pin rules out.
    """

    def __init__(
        self,
        step: Step,
        operator: OperatorKind,
        meshes: Meshes,
        recipes: Recipes,
        known: KnownUses,
    ) -> None:
        """`known` is shared by the steps of one kind of operator, whatever their micro-batch."""
        self._operator, self._meshes, info = operator, meshes, operator.info
        self._decodes = step.decodes
        self._by_recipe = known.setdefault((operator.slots, operator.roles), {})
        # What one axis can do: split a factor, stay idle, pass a partial sum on, or form a ring.
        factors = dict.fromkeys(slot.dimension for slot in operator.slots)
        self._uses = [*((factor, 1) for factor in factors), REPLICATED]
        if operator.takes_partial and not step.engine.mirrors_forward:
            self._uses.append(PARTIAL)
        self._first_ring = len(self._uses)
        if rings.has_ring(info) and (queries := rings.queries_and_keys(info)[0]) in factors:
            self._uses.append((queries, 1))
        every = digits_of(meshes.axes, len(self._uses))
        is_possible = self._is_possible(every, recipes)
        self._strategies = every[:, is_listed := is_possible.any(axis=1)]
        self._rows, self._columns = np.nonzero(is_possible[is_listed])
        self._prices = self._priced(step)
        self._merged: dict[tuple[Operand, ...], Merged] = {}

    def _factors(self, strategies: Indices) -> Indices:
        return np.array([factor for factor, _ in self._uses])[strategies]

    def _is_possible(self, strategies: Indices, recipes: Recipes) -> NDArray[np.bool_]:
        """Whether each strategy divides its factors, and suits any recipe, on each mesh."""
        operator, meshes, factors = self._operator, self._meshes, self._factors(strategies)
        allowed = self._allowed_uses(recipes)
        is_possible = allowed[np.arange(meshes.axes)[:, np.newaxis], strategies].all(axis=0)
        uneven = {slot.dimension for slot in operator.slots if slot.uneven}
        for factor in {slot.dimension for slot in operator.slots} - uneven:
            divides = multiple(operator.info.rule.sizes[factor]) % meshes.ways == 0
            is_possible &= divides[mask_of(factors == factor)]
        if self._first_ring < len(self._uses):  # a ring has all the axes that split the queries
            in_ring = mask_of(strategies == self._first_ring)
            is_whole = (in_ring == 0) | (in_ring == mask_of(factors == self._uses[-1][0]))
            is_possible &= is_whole[:, np.newaxis]
        return np.asarray(is_possible)

    def _allowed_uses(self, recipes: Recipes) -> NDArray[np.bool_]:
        """Whether each axis may have each use on each mesh. One of size 1 can only be idle."""
        sizes = self._meshes.sizes
        is_idle = np.array([use == REPLICATED for use in self._uses])[:, np.newaxis]
        allowed = (sizes > 1)[:, np.newaxis] | is_idle
        if recipes.distinct:
            by_recipe = np.stack([self._uses_under(*each) for each in recipes.distinct], axis=-1)
            allowed &= by_recipe.take(recipes.numbers, axis=-1)
        return np.asarray(allowed)

    def _uses_under(self, recipe: Splitting, padded_sizes: tuple[int, ...]) -> NDArray[np.bool_]:
        """By axis and use."""
        if (allowed := self._by_recipe.get((recipe, padded_sizes))) is None:
            allowed = np.ones((len(padded_sizes), len(self._uses)), dtype=bool)
            own = recipe.for_decoding(self._operator) if self._decodes else recipe
            if uses := own.uses(self._operator, padded_sizes[-len(recipe.purposes) :]):
                allowed[-len(uses) :] = list(map(self._uses_within, uses))
            self._by_recipe[recipe, padded_sizes] = allowed
        return allowed

    def _uses_within(self, allowed: AxisUse) -> list[bool]:
        """Whether a recipe allows each use. A factor may have several roles, so any will do."""
        operator = self._operator
        starts = {(slot.dimension, slot.blocks) for slot in operator.slots} | {*self._uses}
        factors = {start[0] for start in starts if allowed.has(operator, start)}
        return [factor in factors for factor, _ in self._uses]

    def _priced(self, step: Step) -> Table:
        """For each possible strategy on each mesh. Maxima are negated, to merge as minima."""
        operator, meshes = self._operator, self._meshes
        strategies = self._strategies[:, self._rows]
        is_ring = np.asarray((strategies == self._first_ring).any(axis=0))
        sizes = meshes.sizes[:, self._columns]
        shards = Shards.of(operator.info, self._factors(strategies), sizes, is_ring)
        collective_ns = partial(meshes.collective_ns, self._columns)
        priced = OperatorPrices(
            operator, shards, collective_ns, meshes.cluster.device, step.profile
        )
        prices = np.zeros((4, len(is_ring)))
        prices[0] = priced.total_ns()
        if operator.reruns or operator.makes_logits:
            prices[1] = priced.rerun_ns() if operator.reruns else priced.extra_ns()[:, -1]
        if operator.parameter_elements:
            prices[2:] = -priced.forward_ns, priced.forward_ns - priced.compute_ns
        return prices

    def merged(self, operands: tuple[Operand, ...]) -> Merged:
        """The strategies, as far as the layouts of these operands tell them apart."""
        if operands not in self._merged:
            values = {each.position: self._digits(each, gradient=False) for each in operands}
            gradients = {each.position: self._digits(each, gradient=True) for each in operands}
            by_use = zip(self._uses, *values.values(), *gradients.values(), strict=True)
            distinct, alike = numbered(tuple(digits) for _, *digits in by_use)
            codes = number_of(np.array(alike)[self._strategies], len(distinct))
            _, firsts, numbers = np.unique(codes, return_index=True, return_inverse=True)
            least = np.full((len(self._prices), len(firsts) * self._meshes.count), np.inf)
            places = numbers[self._rows] * self._meshes.count + self._columns
            for row, prices in zip(least, self._prices, strict=True):
                np.minimum.at(row, places, prices)
            ns, *others = least.reshape(len(least), len(firsts), self._meshes.count)
            extra_ns, forward_ns, backward_ns = np.where(np.isinf(ns), 0.0, others)
            uses = self._strategies[:, firsts]
            self._merged[operands] = Merged(
                {position: np.array(digits)[uses] for position, digits in values.items()},
                {position: np.array(digits)[uses] for position, digits in gradients.items()},
                ns,
                extra_ns,
                (-forward_ns, -forward_ns - backward_ns),
            )
        return self._merged[operands]

    def _digits(self, operand: Operand, *, gradient: bool) -> list[int]:
        """The digit that each use of an axis gives to an operand's layout, or its gradient's."""
        info, (position, by_dimension) = self._operator.info, operand
        rule, strategies = info.rule, [Layout([use]) for use in self._uses]
        if position >= len(rule.inputs):
            layouts = rule.output_layouts(position - len(rule.inputs), strategies)
            layouts = [layout.finished() for layout in layouts] if gradient else layouts
        else:
            layouts = (rule.gradient_layouts if gradient else rule.input_layouts)(
                position, strategies
            )
            if position and self._first_ring < len(layouts):
                layouts[-1] = rings.with_keys_split(info, position, strategies[-1], layouts[-1])
        unsplit = {REPLICATED: IDLE, PARTIAL: SUMMED}
        return [unsplit[own] if own in unsplit else by_dimension[own[0]] for (own,) in layouts]
