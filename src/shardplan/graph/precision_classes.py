"""Operator types, grouped by how mixed precision treats them."""

# They hold matmuls, though they are not contractions.
FUSED_MATMULS = frozenset(
    """Attention Experts CachedAttention LatentAttention CompressedAttention Indexer GatedDeltaRule
    Mamba2""".split()
)
LOOKUPS = frozenset("Embedding EmbeddingLookup Gather".split())
# They only copy or drop elements, so rounding before them is as good as rounding after.
COPYING = LOOKUPS | frozenset(
    """Reshape Transpose BroadcastTo Tile Slice Split Unstack Concat Stack Pad Reverse Roll Cast
    OneHot Identity StopGradient Index GatherElements Dropout""".split()
)
# Each is one kernel that a model would write out in float32, and that needs no wider operand.
WIDEN_THEMSELVES = frozenset(
    """LayerNorm RMSNorm GroupNorm BatchNorm BatchNormReLU RotaryEmbedding PartialRotary
    CrossEntropy CausalConv""".split()
)
# They take tokens to their experts and back, in the tokens' type.
ROUTING = frozenset("Dispatch Combine".split())
# The last bits of an operand decide the result: a phase, a rank, or a long sum's small terms.
MAGNIFYING = frozenset(
    "Sin Cos Tan Mod Floor Ceil Round Trunc TopK Sort ArgMax ArgMin Router CumSum".split()
)
# From "CUDA Ops that can autocast to float32" in the documentation of `torch.amp`. Its norms and
# cross-entropy are in WIDEN_THEMSELVES, and `tan` and `cumsum` in MAGNIFYING.
AUTOCAST_FLOAT32 = frozenset(
    """Exp Expm1 Log Log1p Pow Square Reciprocal Rsqrt Softplus Erfinv Softmax LogSoftmax ReduceSum
    ReduceProd""".split()
)
