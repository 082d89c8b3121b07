"""Putting a vision tower's results among a language model's tokens."""

from collections.abc import Sequence

from shardplan.errors import ShardplanError
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import Kept


class PlaceImages(OperatorInfo):
    """(x of (batch, length, hidden), each sequence's image tokens, of (batch, count, hidden), and
    for each place in x the one that goes there, or -1). They replace what is there, or with `add`
    are added to it. All but the image tokens split.
    """

    add: bool = False

    index_inputs = (2,)

    def declare(self) -> Rule:
        x, images, places = self.require_inputs("x", "image tokens", "places")
        if len(x) != 3 or len(images) != 3 or x[::2] != images[::2] or places != x[:2]:
            raise ShardplanError(
                f"PlaceImages got {x}, {images} and {places}; give (batch, length, hidden), (batch,"
                " count, hidden) and (batch, length)"
            )
        return Rule.parse(
            "batch length hidden, batch count hidden, batch length -> batch length hidden",
            {"batch": x[0], "length": x[1], "hidden": x[2], "count": images[1]},
            whole=["count"],
        )

    @property
    def differentiable_inputs(self) -> Sequence[int]:
        return (0, 1)

    def keeps(self, gradients: frozenset[int]) -> Kept:
        return Kept(frozenset([2]))
