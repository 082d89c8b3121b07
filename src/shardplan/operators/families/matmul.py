"""Matmuls, with transposes, broadcast batch dimensions and biases."""

from shardplan.errors import ShardplanError
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.dimensions import rule_of, stretched
from shardplan.operators.rule import Rule, broadcast, named


class MatMul(Contraction):
    """`a @ b` over the last two dimensions; the others broadcast. Any dimension splits, and the
    contraction leaves a partial sum.
    """

    transpose_a: bool = False
    transpose_b: bool = False

    types = ("MatMul", "BatchMatMul")

    def declare(self) -> Rule:
        a, b = self.require_inputs("a", "b")
        operation = f"{self.type} of {a} and {b}"
        if min(len(a), len(b)) < 2:
            raise ShardplanError(
                f"{operation} needs two dimensions in each; reshape (n,) to (1, n)"
            )
        self.require_one_dtype()
        m, k = a[:-3:-1] if self.transpose_a else a[-2:]
        depth, n = b[:-3:-1] if self.transpose_b else b[-2:]
        if k != depth:
            raise ShardplanError(
                f"{operation} contracts size {k} with size {depth}; make them equal, or check"
                " transpose_a and transpose_b"
            )
        if not (batch := broadcast([a[:-2], b[:-2]], "batch")):
            raise ShardplanError(
                f"{operation} can't broadcast batch dimensions {a[:-2]} and {b[:-2]}; each pair"
                " must be equal, or one of them 1"
            )
        sizes, (left, right) = batch
        left += " k m" if self.transpose_a else " m k"
        right += " n k" if self.transpose_b else " k n"
        text = f"{left}, {right} -> {' '.join(sizes)} m n"
        return Rule.parse(text, sizes | {"m": m, "k": k, "n": n})


class Linear(Contraction):
    """(x, weight of (out, in), optional bias). It splits as MatMul does. Of the devices that hold
    terms of one sum, only the first adds the bias.
    """

    def declare(self) -> Rule:
        x, weight, *biases = self.require_inputs("x", "weight", "bias", optional=1)
        if len(weight) != 2 or x[-1:] != weight[1:]:
            raise ShardplanError(
                f"Linear of {x} and weight {weight} needs x of (..., in) and a weight of (out, in);"
                " make the last sizes equal"
            )
        if any(bias != weight[:1] for bias in biases):
            raise ShardplanError(
                f"Linear with weight {weight} needs a bias of shape {weight[:1]}, not {biases[0]}"
            )
        self.require_one_dtype()
        rows = named("d", x[:-1])
        inputs = [[*rows, "k"], ["n", "k"], *[["n"]] * len(biases)]
        return rule_of(inputs, [[*rows, "n"]], rows | {"k": x[-1], "n": weight[0]})


class Addmm(Contraction):
    """(bias, a, b) gives `bias + a @ b`. It splits, and adds its bias once, as Linear does."""

    multiplied = (1, 2)

    def declare(self) -> Rule:
        bias, a, b = self.require_inputs("bias", "a", "b")
        if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
            raise ShardplanError(f"Addmm can't multiply {a} by {b}; give (m, k) and (k, n)")
        if (words := stretched(bias, {"m": a[0], "n": b[1]})) is None:
            raise ShardplanError(
                f"Addmm of {a} and {b} needs a bias that broadcasts to {(a[0], b[1])}, not {bias}"
            )
        self.require_one_dtype()
        sizes = {"m": a[0], "k": a[1], "n": b[1]}
        return rule_of([words, ["m", "k"], ["k", "n"]], [["m", "n"]], sizes)


class BlockMatMul(Contraction):
    """(x, weight of (blocks x out, in)). Each of the `blocks` parts of x's last dimension has its
    own matrix. It splits the blocks, and as MatMul does.
    """

    blocks: int

    def declare(self) -> Rule:
        x, weight = self.require_inputs("x", "weight")
        fits = len(weight) == 2 and self.blocks > 0 and x[-1:] == (self.blocks * weight[1],)
        if not fits or weight[0] % self.blocks:
            raise ShardplanError(
                f"BlockMatMul got {x} and {weight}; give (..., {self.blocks} x in) and"
                f" ({self.blocks} x out, in)"
            )
        self.require_one_dtype()
        rows = " ".join(sizes := named("d", x[:-1]))
        sizes |= {"blocks": self.blocks, "k": weight[1], "n": weight[0] // self.blocks}
        return Rule.parse(f"{rows} (blocks k), (blocks n) k -> {rows} (blocks n)", sizes)
