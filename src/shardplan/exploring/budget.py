"""What some number of tokens takes, in days and in money."""

import math
import re
from collections.abc import Mapping
from numbers import Real

from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.presets import find_preset
from shardplan.planner.plan import Plan
from shardplan.report.tables import Column, count_column

_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_DAYS, _COST = Column("days", "Days", "{:,.2f}".format), count_column("cost", "Cost")


class Budget:
    """With no tokens, it has no columns."""

    def __init__(
        self, plan: Plan, tokens: float | str | None, price: float | Mapping[str, float] | None
    ) -> None:
        if price is not None and tokens is None:
            raise ShardplanError("a price needs tokens; give both, like 15T and 2.5")
        if tokens is not None and not plan.tokens_per_second:
            raise ShardplanError("the graph doesn't say how many tokens a step has; set its tokens")
        self._tokens, self._price = None if tokens is None else _tokens(tokens), price
        self.columns = [_DAYS] * (tokens is not None) + [_COST] * (price is not None)

    def hourly(self, cluster: Cluster) -> float | None:
        """The price of one device for an hour."""
        price: object = self._price
        if isinstance(price, Mapping):
            prices = {find_preset(name).device.name: each for name, each in price.items()}
            if (price := prices.get(cluster.device.name)) is None:
                raise ShardplanError(f"no price is given for {cluster.device.name}; add one")
        if price is not None and not (isinstance(price, Real) and 0 <= float(price) < math.inf):
            raise ShardplanError(f"price is {price!r}; give one device's for an hour, like 2.5")
        return None if price is None else float(price)

    def figures(self, cluster: Cluster, tokens_per_second: float | None) -> dict[str, float | None]:
        """By the keys of its columns."""
        if not (self._tokens and tokens_per_second):
            return {}
        hours, price = self._tokens / tokens_per_second / 3600, self.hourly(cluster)
        return {"days": hours / 24, "cost": price and hours * cluster.devices * price}


def _tokens(given: float | str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmbgt]?)", str(given).strip().lower())
    if not (match and float(match[1])):
        raise ShardplanError(f"tokens is {given!r}; give a number, like 15T, 300B or 2e12")
    return float(match[1]) * _MULTIPLES[match[2]]
