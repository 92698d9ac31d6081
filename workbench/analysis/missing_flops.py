"""Says which of the operators without a formula leave a total of FLOPs too low.

FLOPs count products, not pointwise work, reductions or copies. So most uncounted operators aren't missing.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from workbench import units

OUTSIDE_GRAPHS = "any code outside the graphs"
_PRODUCTS = re.compile(
    r"::|mm($|_)|mv$|dot$|matmul|einsum|conv(\d|olution|_)|linear|attention|transformer|rnn|lstm|gru|dist($|_)"
    r"|fft|stft|linalg_|solve|cholesky|inverse|svd|(^|ge|orm|org)qr|matrix_|det$|^inner$|^cov$|^corrcoef$"
)
_ONLY_LOOK_LIKE_IT = re.compile(
    r"upsample|_norm$|cross$|check_errors|fused_(lstm|gru)_cell|shift$|freq$|resolve|flatten_weight"
    r"|^dist$|powsum|reorder|slice_inverse"
)


def does_products(operator: str) -> bool:
    """An operator from outside ATen is written with its namespace, and may do anything."""
    is_light = "::" not in operator and _ONLY_LOOK_LIKE_IT.search(operator)
    return bool(_PRODUCTS.search(operator)) and not is_light


def missing_from(uncounted: Iterable[object]) -> str | None:
    """Lists the operators that do products, among those in values of the column `uncounted`."""
    names = (name for text in uncounted if isinstance(text, str) for name in text.split(", "))
    return ", ".join(filter(does_products, dict.fromkeys(names))) or None


def total_in_words(count: float, missing: str | None, period: str) -> str:
    """Gives "5 GFLOP a step", or a total that says what it lacks."""
    if missing is None:
        return f"{units.flops(count)} {period}"
    names = missing.split(", ")
    lacks = f"no formula for {units.listed(names, 80)}"
    return (
        f"at least {units.flops(count)} {period} (there is {lacks})" if count else f"unknown FLOPs ({lacks})"
    )
