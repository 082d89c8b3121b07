"""An operator's strategies, as a list that shows itself as a table."""

from collections.abc import Iterable
from typing import Any

from shardplan.operators.strategy import Strategy, strategies_table
from shardplan.render.tables import Page
from shardplan.render.text import counted


class Strategies(list[Strategy]):
    """`facts` say what they are strategies of, and head the table."""

    def __init__(self, strategies: Iterable[Strategy], facts: dict[str, str]) -> None:
        super().__init__(strategies)
        self._facts = facts

    def _page(self) -> Page:
        times = (
            f"{counted(len(self), 'strategy', 'strategies')}, forward pass only. The total"
            " finishes any sum by all-reduce; a reduce-scatter can take its place."
        )
        facts = [(label, [text]) for label, text in (self._facts | {"Times": times}).items()]
        return Page(facts, {"strategies": strategies_table(self)})

    def __str__(self) -> str:
        return repr(self._page())

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each."""
        return strategies_table(self).to_pandas()
