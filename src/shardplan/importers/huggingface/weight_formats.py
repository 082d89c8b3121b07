"""The formats of quantised weights: the type of an element, and the scales stored beside it."""

from dataclasses import dataclass

EVERY_LAYER = "*"


@dataclass(frozen=True)
class Format:
    """A group shares one scale. It spans `inputs` inputs of `outputs` outputs, where 0 is all.

    `scale_bytes` includes any zero point. `targets` are patterns for the layers in this format.
    `matmuls` is the type in which a device that has FP4 multiplies it, if not the model's own.
    """

    dtype: str
    inputs: int = 0
    outputs: int = 1
    scale_bytes: float = 4
    targets: tuple[str, ...] = (EVERY_LAYER,)
    matmuls: str = ""

    @property
    def group(self) -> str:
        """What shares a scale, in words."""
        if not self.inputs:
            return "each output" if self.outputs else "each matrix"
        if self.outputs > 1:
            return f"each group of {self.outputs} x {self.inputs}"
        return f"each group of {self.inputs}"


FP8_PER_MATRIX = Format("fp8", outputs=0)
# The microscaling formats' scale is a power of two, in one byte.
MXFP8 = Format("fp8", inputs=32, scale_bytes=1)
# Engines multiply MXFP4 weights by MXFP8 activations.
MXFP4 = Format("mxfp4", inputs=32, scale_bytes=1, matmuls="mxfp8")
# Its scales are FP8. The one float32 that scales a whole matrix again is not counted.
NVFP4 = Format("nvfp4", inputs=16, scale_bytes=1, matmuls="nvfp4")
# bitsandbytes' double quantisation leaves a byte for each scale, and a float32 for every 256.
NF4 = Format("nf4", inputs=64, scale_bytes=1 + 4 / 256)
