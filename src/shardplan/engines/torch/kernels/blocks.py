"""Attention of some queries to one block of the keys, with the statistic that joins such blocks.

That statistic is each query's log-sum-exp of its scores. Given the joined result and statistic,
the backward kernels give this block's exact terms of the gradients. torch's public attention
returns no statistic, so these are the kernels behind it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardplan.engines.torch.shards.local import wide

_ATEN = torch.ops.aten
_STATISTICS_IN_A_TILE = 32  # the memory-efficient kernel pads them to a multiple of this


def hidden_score(dtype: torch.dtype) -> float:
    """It is finite, since kernels differ in what they give for a row of infinities."""
    return max(-1e30, torch.finfo(dtype).min / 2)


class Block(NamedTuple):
    """Operands are (batch, heads, length, width). `kept` draws a dropout's scaled mask."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float
    kept: Callable[[Tensor], Tensor] | None
    softcap: float | None = None

    @property
    def kernel(self) -> str:
        """The quickest that takes it."""
        query, is_one_width = self.query, self.query.shape[-1] == self.value.shape[-1]
        is_aligned = not any(size % 8 for size in (*self.key.shape[2:], self.value.shape[-1]))
        if self.softcap:
            return "plain"
        if self.kept is None and query.is_cpu and is_one_width:
            return "cpu"
        if self.kept or not (query.is_cuda and is_aligned) or query.dtype == torch.float64:
            return "plain"
        is_flash = query.dtype.itemsize == 2 and is_one_width and query.shape[-1] <= 256
        return "flash" if is_flash and self.bias is None else "efficient"

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the result, and the statistic as (batch, heads, length)."""
        query, key, value, bias, is_causal, scale, kept, _ = self
        if self.kernel == "cpu":
            kernel = _ATEN._scaled_dot_product_flash_attention_for_cpu
            made = kernel(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
        elif self.kernel == "flash":
            kernel = _ATEN._scaled_dot_product_flash_attention
            made = kernel(query, key, value, 0.0, is_causal, scale=scale)
        elif self.kernel == "efficient":
            kernel = _ATEN._scaled_dot_product_efficient_attention
            made = kernel(*self._for_each_head(), True, 0.0, is_causal, scale=scale)
        else:
            statistic = (scores := self._scores()).logsumexp(-1)
            shares = (scores - statistic[..., None]).exp().to(query.dtype)
            made = (kept(shares) * shares if kept else shares) @ self._for_each_head()[2], statistic
        return made[0], made[1][..., : query.shape[2]]

    def backward(self, gradient: Tensor, result: Tensor, statistic: Tensor) -> list[Tensor]:
        """Return this block's terms of the queries', the keys' and the values' gradients."""
        query, key, value, bias, is_causal, scale, *_ = self
        statistic, unused = statistic.contiguous(), query.new_zeros((), dtype=torch.int64)
        if self.kernel == "cpu":
            kernel = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward
            operands = gradient, query, key, value, result, statistic, 0.0, is_causal
            made = kernel(*operands, attn_mask=bias, scale=scale)
        elif self.kernel == "flash":
            kernel = _ATEN._scaled_dot_product_flash_attention_backward
            sizes = None, None, query.shape[2], key.shape[2], 0.0, is_causal
            state = query.new_zeros(2, dtype=torch.uint64), unused
            made = kernel(gradient, *self[:3], result, statistic, *sizes, *state, scale=scale)
        elif self.kernel == "efficient":
            kernel = _ATEN._scaled_dot_product_efficient_attention_backward
            statistic = functional.pad(statistic, (0, -query.shape[2] % _STATISTICS_IN_A_TILE))
            saved = *self._for_each_head(), result, statistic, unused, unused
            made = kernel(gradient, *saved, 0.0, [True] * 3 + [False], is_causal, scale=scale)
        else:
            made = self._plain_backward(gradient, result, statistic)
        return [made[0], *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in made[1:3])]

    def _for_each_head(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The operands and the bias, for kernels that share no keys between heads."""
        query, groups = self.query, self.query.shape[1] // self.key.shape[1]
        key, value = (each.repeat_interleave(groups, 1) for each in (self.key, self.value))
        shape = (*query.shape[:3], key.shape[2])
        return query, key, value, None if self.bias is None else self.bias.expand(shape)

    def _capped_scores(self) -> Tensor:
        query, key, *_ = self._for_each_head()
        scores = (query @ key.mT).to(wide(query)) * self.scale
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def _scores(self) -> Tensor:
        scores, bias = self._capped_scores(), self.bias
        if self.is_causal:
            is_later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
            return scores.masked_fill(is_later, -torch.inf)
        return scores if bias is None else scores + bias

    def _plain_backward(self, gradient: Tensor, result: Tensor, statistic: Tensor) -> list[Tensor]:
        query, key, value, _ = self._for_each_head()
        shares = (self._scores() - statistic[..., None]).exp().to(query.dtype)
        mask = self.kept(shares) if self.kept else 1
        mean = (gradient * result).sum(-1, keepdim=True)
        to_scores = shares * ((gradient @ value.mT) * mask - mean) * self.scale
        if self.softcap:
            to_scores = to_scores * (1 - (self._capped_scores() / self.softcap) ** 2).to(
                query.dtype
            )
        return [to_scores @ key, to_scores.mT @ query, (shares * mask).mT @ gradient]
