"""The problems of Google's IOPDDL contest: JSON, plain or gzipped."""

import codecs
import gzip
import io
import math
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shardplan import files
from shardplan.errors import ShardplanError
from shardplan.solver.problem import Indices, Problem, Sites, Structure, Table, UseSites

FORBIDDEN = 10**18
MAX_BYTES = 2**31  # once unpacked
_MAX_MEMORY = 2**53  # floats hold every whole number up to this


class _Nodes(msgspec.Struct, forbid_unknown_fields=True):
    intervals: list[tuple[int, int]]
    costs: list[msgspec.Raw]  # most repeat, and are read once
    usages: list[msgspec.Raw]


class _Edges(msgspec.Struct, forbid_unknown_fields=True):
    nodes: list[tuple[int, int]] = []
    costs: list[msgspec.Raw] = []


class _Problem(msgspec.Struct, forbid_unknown_fields=True):
    nodes: _Nodes
    edges: _Edges = msgspec.field(default_factory=_Edges)
    usage_limit: int | None = None
    name: Any = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    problem: _Problem


class Contest:
    """One file's problem, with its costs also as the integers that it states."""

    def __init__(self, path: files.PathLike) -> None:
        self._numbers: dict[bytes, int] = {}
        self._rows: list[Indices] = []
        with files.naming(files.checked_path(path)):
            content = _unpacked(Path(path)).removeprefix(codecs.BOM_UTF8)
            try:
                self._read(msgspec.json.decode(content, type=_File).problem)
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError as error:
                raise ShardplanError(f"{error}; give a whole JSON file, in UTF-8") from None

    def cost(self, choices: Indices) -> int:
        """Exact, however large."""
        terms = zip(self.problem.structure.costs, self._integers, strict=True)
        return sum(sum(own[tuple(choices[sites.nodes.T])].tolist()) for sites, own in terms)

    def _read(self, given: _Problem) -> None:
        nodes, edges = given.nodes, given.edges
        _check_counts("nodes", intervals=nodes.intervals, costs=nodes.costs, usages=nodes.usages)
        _check_counts("edges", nodes=edges.nodes, costs=edges.costs)
        # A kind of node has one row of costs and one of usages.
        numbers: dict[tuple[int, int], int] = {}
        kinds = [
            numbers.setdefault(self._node(node, *own), len(numbers))
            for node, own in enumerate(zip(nodes.intervals, nodes.costs, nodes.usages, strict=True))
        ]
        rows, sizes = self._rows, [len(self._rows[costs]) for costs, _ in numbers]
        members: list[list[int]] = [[] for _ in numbers]
        for node, kind in enumerate(kinds):
            members[kind].append(node)
        places = [np.array(each)[:, np.newaxis] for each in members]
        sites, self._integers = list(map(Sites, places)), [rows[costs] for costs, _ in numbers]
        for (row, first, second), pairs in self._edges(edges, kinds, sizes).items():
            sites.append(Sites(np.array(pairs)))
            self._integers.append(rows[row].reshape(sizes[first], sizes[second]))
        moments = {
            t: at for at, t in enumerate(sorted({t for own in nodes.intervals for t in own}))
        }
        spans = np.array([[moments[t] for t in own] for own in nodes.intervals])
        uses = [UseSites(own, *spans[own[:, 0]].T) for own in places]
        held = [rows[usages].astype(float) for _, usages in numbers]
        structure = Structure(np.array(kinds, dtype=np.intp), sites, uses, max(1, len(moments)))
        costs = list(map(_with_forbidden, self._integers))
        most = structure.even_profile([own.max() for own in held]).max()
        self.problem = Problem(structure, sizes, costs, held, _limit(given.usage_limit, most))

    def _node(
        self, node: int, interval: tuple[int, int], costs: msgspec.Raw, usages: msgspec.Raw
    ) -> tuple[int, int]:
        found = self._row(costs, f"node {node}", "cost"), self._row(usages, f"node {node}", "usage")
        counts = [len(self._rows[each]) for each in found]
        if counts[0] != counts[1] or not counts[0]:
            raise ShardplanError(
                f"node {node} has {counts[0]} costs and {counts[1]} usages; give one of each for"
                " every option, and one option or more"
            )
        if interval[0] > interval[1]:
            raise ShardplanError(
                f"node {node}'s interval {[*interval]} ends before it starts; swap its ends"
            )
        return found

    def _edges(
        self, edges: _Edges, kinds: list[int], sizes: list[int]
    ) -> dict[tuple[int, int, int], list[tuple[int, int]]]:
        """By their row of costs and the kinds of their two nodes."""
        alike = defaultdict(list)
        for edge, (pair, costs) in enumerate(zip(edges.nodes, edges.costs, strict=True)):
            if missing := [node for node in pair if not 0 <= node < len(kinds)]:
                raise ShardplanError(
                    f"edge {edge} goes to node {missing[0]}, which is missing; there are"
                    f" {len(kinds):,} nodes, numbered from 0"
                )
            row, first, second = self._row(costs, f"edge {edge}", "cost"), *(kinds[n] for n in pair)
            if len(self._rows[row]) != sizes[first] * sizes[second]:
                raise ShardplanError(
                    f"edge {edge} has {len(self._rows[row])} costs, but nodes {pair[0]} and"
                    f" {pair[1]} have {sizes[first]} x {sizes[second]} pairs of options; give one"
                    " for each pair"
                )
            alike[row, first, second].append(pair)
        return alike

    def _row(self, text: msgspec.Raw, owner: str, what: str) -> int:
        """Its number among the distinct rows."""
        if (number := self._numbers.setdefault(bytes(text), len(self._rows))) == len(self._rows):
            try:
                values = msgspec.json.decode(text, type=list[int])
            except msgspec.ValidationError:
                raise ShardplanError(f"{owner}'s {what}s are not a list of whole numbers") from None
            if (least := min(values, default=0)) < 0:
                raise ShardplanError(f"{owner} has a negative {what}, {least}; use 0 or more")
            if max(values, default=0) > FORBIDDEN:
                values = [min(value, FORBIDDEN) for value in values]
            self._rows.append(np.array(values, dtype=np.int64))
        return number


def _unpacked(path: Path) -> bytes:
    """A gzip file ends with its size, less any multiple of 4 GiB."""
    size, content = path.stat().st_size, b""
    if size <= MAX_BYTES:
        with path.open("rb") as file:  # a pipe has no size
            size = len(content := file.read(size or MAX_BYTES + 1))
    if content.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(io.BytesIO(content)) as packed:
                if (size := int.from_bytes(content[-4:], "little")) <= MAX_BYTES:
                    size = len(content := packed.read(MAX_BYTES + 1))
                else:
                    packed.read(2**26)  # one that is cut short ends with anything
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ShardplanError(f"{error}; the file is cut short or damaged") from None
    if size > MAX_BYTES:
        raise ShardplanError(
            f"it is past the limit of {MAX_BYTES:,} bytes, once unpacked; give a smaller one"
        )
    return content


def _check_counts(what: str, **lists: list[Any]) -> None:
    if len(set(map(len, lists.values()))) > 1:
        counts = ", ".join(f"{len(own):,} {key}" for key, own in lists.items())
        raise ShardplanError(f"{what} has {counts}; give as many of each")


def _with_forbidden(costs: Indices) -> Table:
    return np.where(costs < FORBIDDEN, costs, np.inf)


def _limit(given: int | None, most: float) -> float:
    if given is not None and given < 0:
        raise ShardplanError(f"usage_limit is {given}; use 0 or more")
    if given is not None and most >= _MAX_MEMORY:
        raise ShardplanError(
            f"usages can add up to {most:.3g}, past the limit of 2^53; use a larger unit"
        )
    return math.inf if given is None or given >= most else float(given)
