"""The words of a case's name, such as 4096x4096x2^12:bf16:nt. A name is all it takes to build a case."""

import re

import torch

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}


def parse_count(text: str) -> int:
    """A count written as 1000, 1_000, 1e3 or 2^10."""
    if power := re.fullmatch(r"(\d+)(?:\^|\*\*)(\d{1,2})", text):
        return int(power[1]) ** int(power[2])
    if re.fullmatch(r"\d+(_\d+)*|\d+(\.\d+)?e\d{1,2}", text):
        return round(float(text))
    raise ValueError(f"{text!r} is not a count such as 1000, 1e3 or 2^10")


def parse_size(text: str) -> tuple[list[int], list[str]]:
    """The dimensions at the front of a name, and the words after them."""
    shape, *words = text.strip().lower().replace("×", "x").split(":")
    return [parse_count(part) for part in shape.split("x")], words
