"""Recognises the operators that a compiler calls as they are, such as matrix products."""

from __future__ import annotations

import functools
import re

_PRODUCTS, _CONVOLUTIONS, _ATTENTION = "matrix products", "convolutions", "attention"
_RECURRENT, _OTHERS = "recurrent layers", "solvers, sorting and FFTs"
# `linear`, `matmul` and `scaled_dot_product_attention` aren't here, because they may also run operators that
# can be fused. What they call is.
_OPERATORS = {
    _PRODUCTS: r"aten::(mm|addmm|bmm|baddbmm|addbmm|mv|addmv|v?dot|_addmm_activation|mkldnn_linear\w*"
    r"|_(int|scaled|grouped|scaled_grouped|weight_int\dpack|sparse|cslt_sparse)_(add)?mm\w*)"
    r"|(mkl|mkldnn|onednn|quantized)::\w*(linear|matmul)\w*",
    _CONVOLUTIONS: r"aten::\w*convolution\w*|(mkldnn|onednn|quantized)::\w*conv\w*",
    _ATTENTION: r"aten::_(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention\w*",
    _RECURRENT: r"aten::((quantized_)?(lstm|gru)|rnn_tanh|rnn_relu|(mkldnn|_cudnn|miopen)_rnn\w*)",
    _OTHERS: r"aten::(sort|topk|_fft_\w+|triangular_solve|cholesky\w*"
    r"|_?linalg_(solve|inv|cholesky|eig|svd|qr|lu|ldl|lstsq|det|slogdet|matrix_exp)\w*)",
    "communication": r"_?c10d\w*::\w+",
    "custom operators": r"(?!(aten|prims?|rngprims|inductor\w*|profiler|higher_order|quantized_decomposed)::)"
    r"\w+::\w+",
}
_KERNELS = {
    _ATTENTION: r"flash|fmha|sdpa",
    _RECURRENT: r"rnn|lstm",
    _CONVOLUTIONS: r"conv(?!ert)|fprop|dgrad|wgrad",
    _PRODUCTS: r"gemm|gemv|cutlass|cublas|nvjet",
}


@functools.lru_cache(maxsize=4096)
def kind_of_operator(name: str) -> str | None:
    """Gives, for example, "matrix products" for ``aten::addmm``, and None for ``aten::relu``."""
    return next((kind for kind, pattern in _OPERATORS.items() if re.fullmatch(pattern, name)), None)


@functools.lru_cache(maxsize=4096)
def kind_of_kernel(name: str) -> str | None:
    """Goes by a GPU kernel's name, which is all that a replayed CUDA graph shows."""
    if name.startswith("triton_"):
        return None
    return next((kind for kind, pattern in _KERNELS.items() if re.search(pattern, name, re.IGNORECASE)), None)
