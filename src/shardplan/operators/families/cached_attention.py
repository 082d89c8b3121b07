"""Attention of one new token for each sequence, over the tokens in a resident cache."""

from shardplan.errors import ShardplanError
from shardplan.hardware.kernels import Amount, Kernel, Matmul
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule
from shardplan.operators.work import STATISTIC_BYTES, Shard, Usage

_ROLES = {"KV_heads": "heads", "groups": "heads", "context": "sequence"}


class Cached(OperatorInfo, base=True):
    """The new token takes the cache's last place. Devices that split the context exchange each
    head's highest score, then its weighted sum and the sum of the weights.
    """

    def _rule(self, text: str, sizes: dict[str, int], whole: list[str]) -> Rule:
        return Rule.parse(
            text,
            sizes,
            whole=whole,
            reduced=["context"],
            uneven=["context"],  # a cache is held in pages, which any number of devices can share
            last_resort=["groups"] if sizes["KV_heads"] > 1 else [],
            roles=_ROLES,
        )

    @property
    def differentiable_inputs(self) -> tuple[int, ...]:
        return ()

    def exchanges(self, shard: Shard) -> tuple[list[Amount], list[Amount]]:
        heads = STATISTIC_BYTES * shard.size("batch", "KV_heads", "groups")
        return [heads, heads * (shard.size("value_width") + 1)], []

    def _reading(self, shard: Shard, moved_bytes: Amount, keys: Amount, width: Amount) -> Kernel:
        """One launch writes the new token. `width` is a key's and a value's together."""
        count, rows = shard.size("batch", "KV_heads"), shard.size("groups")
        matmul = Matmul(count, rows, width, keys, self.dtypes[0], tiled=False)
        return Kernel(moved_bytes, matmul, launches=2)


class CachedAttention(Cached):
    """(query, key, value, key cache, value cache, optional sinks). A cache is (batch, KV heads,
    context, width), and the others are as Attention takes them, with a length of 1. It splits the
    batch, KV heads and context; splitting the query heads in a group repeats the cache.
    """

    heads: int | None = None

    @property
    def caches(self) -> tuple[int, ...]:
        return (3, 4)

    def declare(self) -> Rule:
        self.require_inputs(
            "query", "key", "value", "key cache", "value cache", "sinks", optional=1
        )
        query, _, _, keys, values, *sinks = self.inputs
        error = ShardplanError(
            f"CachedAttention got {', '.join(map(str, self.inputs))}; give one token's query, key"
            " and value as Attention takes them, and caches of (batch, KV heads, context, width)"
        )
        if len(keys) != 4 or len(values) != 4 or len(query) != (3 if self.heads else 4):
            raise error
        batch, kv_heads, context, width = keys
        groups = max(1, (self.heads or query[1]) // kv_heads)
        sizes = {"batch": batch, "KV_heads": kv_heads, "groups": groups, "context": context}
        form = "batch 1 ({} {})" if self.heads else "batch ({}) 1 {}"
        widths = ("width", "value_width")
        asked, answered = (form.format("KV_heads groups", each) for each in widths)
        operands = [asked, *(form.format("KV_heads", each) for each in widths)]
        operands += [f"batch KV_heads context {each}" for each in widths]
        operands += ["(KV_heads groups)" for _ in sinks]
        sizes |= {"width": width, "value_width": values[3]}
        rule = self._rule(f"{', '.join(operands)} -> {answered}", sizes, [*widths])
        if tuple(map(rule.shape, rule.inputs)) != self.inputs:
            raise error
        return rule

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        width = shard.size("width") + shard.size("value_width")
        return [self._reading(shard, shard.total_bytes(), shard.size("context"), width)]


class LatentAttention(Cached):
    """(query with packed heads, latent, shared key, the weight that expands a latent, cache of
    (batch, context, latent + shared), optional places selected in it, of (batch, 1, keys chosen)).
    The weight is applied to the query and the result, so the cache stays compressed. It splits the
    batch and context; splitting heads repeats the cache.
    """

    heads: int

    @property
    def caches(self) -> tuple[int, ...]:
        return (4,)

    def declare(self) -> Rule:
        self.require_inputs(
            "query", "latent", "shared key", "weight", "cache", "selected", optional=1
        )
        query, latent, shared, weight, cache, *selected = self.inputs
        error = ShardplanError(
            f"LatentAttention got {', '.join(map(str, self.inputs))}; give (batch, 1, heads x"
            " (plain + shared)), (batch, 1, latent), (batch, 1, shared), (heads x (plain + value),"
            " latent) and (batch, context, latent + shared)"
        )
        if list(map(len, self.inputs)) != [3, 3, 3, 2, 3, *(3 for _ in selected)] or self.heads < 1:
            raise error
        asked, pair = query[2] // self.heads, weight[0] // self.heads
        widths = {"asked": asked, "pair": pair, "latent": latent[2], "shared": shared[2]}
        widths |= {"entry": latent[2] + shared[2], "value_width": pair - asked + shared[2]}
        widths |= {"chosen": selected[0][2]} if selected else {}
        rule = self._rule(
            "batch 1 (groups asked), batch 1 latent, batch 1 shared, (groups pair) latent,"
            f" batch context entry{', batch 1 chosen' if selected else ''}"
            " -> batch 1 (groups value_width)",
            {"batch": query[0], "KV_heads": 1, "groups": self.heads, "context": cache[1]} | widths,
            list(widths),
        )
        is_whole = 0 < widths["value_width"] < pair
        if not is_whole or tuple(map(rule.shape, rule.inputs)) != self.inputs:
            raise error
        return rule

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """The weight's two halves are priced as one matmul in two launches."""
        heads, rows, depth, columns = map(shard.size, ("groups", "batch", "pair", "latent"))
        matmul = Matmul(heads, rows, depth, columns, self.dtypes[0])
        absorbing = Kernel(shard.input_bytes[3], matmul, launches=2)
        read = min(1, self.inputs[5][2] / self.inputs[4][1]) if self.inputs[5:] else 1
        moved = shard.total_bytes() - shard.input_bytes[3] - (1 - read) * shard.input_bytes[4]
        keys, width = read * shard.size("context"), shard.size("entry") + shard.size("latent")
        return [absorbing, self._reading(shard, moved, keys, width)]
