import triton
import triton.language as tl


@triton.jit
def leaky(x):
    return tl.where(x < 0, 0.1 * x, x)
