"""The traces here are written by hand, so the expected times can be read off them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.analysis.speedup.attribution import Attribution, Span
from workbench.analysis.speedup.library_calls import kind_of_operator

NODE = "autograd::engine::evaluate_function: "


def times(spans, end_us=100, attribution=None, is_in_graph=False):
    found = (attribution or Attribution()).times(spans, 0, end_us, is_in_graph=is_in_graph)
    return {f"{label.part}: {label.detail}": time_us for label, time_us in found.items()}


def test_a_library_call_has_all_that_it_calls_and_its_caller_keeps_the_rest():
    spans = [Span(10, 70, "aten::linear"), Span(15, 55, "aten::addmm"), Span(20, 30, "aten::copy_")]
    assert times([*spans, Span(80, 90, "aten::relu")], is_in_graph=True) == {
        "library: matrix products": 40,
        "fusible: operators": 30,
        "python: Python and autograd": 30,
    }


def test_a_compiled_call_is_divided_into_guards_wrappers_kernels_and_the_code_at_a_break():
    spans = [
        Span(2, 98, "compiled call"),
        Span(4, 9, "TorchDynamo Cache Lookup"),
        Span(10, 95, "Torch-Compiled Region: 0/0"),
        Span(12, 62, "graph call"),
        Span(15, 60, "## Call CompiledFxGraph abc ##"),
        Span(20, 42, "node linear (extern_kernels.mm)", "user_annotation"),
        Span(21, 41, "aten::mm"),
        Span(45, 55, "cpp_fused_relu_0"),
        Span(70, 77, "aten::nonzero"),
    ]
    assert times(spans) == {
        "overhead: guards": 5,
        "overhead: wrappers": 20,
        "library: matrix products": 20,
        "fusible: generated kernels": 10,
        "outside: operators": 7,
        "outside: Python around graph breaks": 34,
        "outside: Python and autograd": 4,
    }


def test_inductors_code_counts_as_kernels_if_those_have_no_ranges():
    spans = [Span(0, 100, "## Call CompiledFxGraph abc ##"), Span(10, 40, "aten::mm")]
    assert times(spans) == {"fusible: generated kernels": 70, "library: matrix products": 30}


def test_a_backward_node_is_in_a_graph_if_its_forward_operator_was():
    attribution = Attribution()
    forward = [
        Span(0, 50, "graph call"),
        Span(1, 9, "aten::sin", sequence=7),
        Span(60, 70, "aten::exp", sequence=8),
    ]
    times(forward, attribution=attribution)
    backward = [
        *(Span(0, 20, NODE + "ExpBackward0", sequence=8), Span(0, 20, "aten::mul")),
        *(Span(20, 90, NODE + "SinBackward0", sequence=7), Span(20, 90, "aten::cos")),
        *(Span(90, 100, NODE + "torch::autograd::AccumulateGrad"), Span(90, 100, "aten::add_")),
    ]
    assert times(backward, attribution=attribution) == {"outside: operators": 30, "fusible: operators": 70}


def test_on_a_gpu_the_host_counts_only_while_no_kernel_runs():
    spans = [
        *(Span(0, 10, "aten::mm"), Span(5, 8, "cudaLaunchKernel", "cuda_runtime", correlation=1)),
        *(Span(20, 30, "aten::relu"), Span(25, 28, "cudaLaunchKernel", "cuda_runtime", correlation=2)),
        Span(9, 70, "sgemm", "kernel", correlation=1),
        Span(65, 85, "elementwise_kernel", "kernel", correlation=2),
    ]
    assert times(spans, is_in_graph=True) == {
        "library: matrix products": 70,
        "fusible: operators": 15,
        "python: Python and autograd": 15,
    }


def test_the_kernels_of_a_cuda_graph_are_told_apart_by_name():
    spans = [
        Span(0, 10, "graph call"),
        Span(0, 10, "cudaGraphLaunch", "cuda_runtime", correlation=1),
        Span(0, 50, "ampere_sgemm_128x64_nn", "kernel", correlation=1),
        Span(50, 80, "pytorch_flash::flash_fwd_kernel<cutlass::half_t>", "kernel", correlation=1),
        Span(80, 100, "triton_poi_fused_convolution_relu_0", "kernel", correlation=1),
    ]
    assert times(spans) == {
        "library: matrix products": 50,
        "library: attention": 30,
        "fusible: generated kernels": 20,
    }


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 110),
            st.integers(0, 60),
            st.sampled_from(["cpu_op", "cuda_runtime", "kernel"]),
            st.sampled_from(["aten::mm", "aten::relu", "graph call", "TorchDynamo Cache Lookup"]),
        ),
        max_size=12,
    )
)
def test_the_parts_add_up_to_the_phase_however_the_spans_overlap(drawn):
    spans = [
        Span(start, start + length, name, category, correlation=1) for start, length, category, name in drawn
    ]
    assert sum(times(spans).values()) == pytest.approx(100)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("aten::convolution_backward", "convolutions"),
        ("mkldnn::_convolution_pointwise", "convolutions"),
        ("aten::_scaled_dot_product_flash_attention_for_cpu_backward", "attention"),
        ("aten::_scaled_dot_product_attention_math", None),
        ("aten::mkldnn_rnn_layer_backward", "recurrent layers"),
        ("aten::_cudnn_rnn", "recurrent layers"),
        ("mkl::_mkl_linear", "matrix products"),
        ("torchvision::nms", "custom operators"),
        ("aten::linalg_vector_norm", None),
        ("aten::_softmax", None),
    ],
)
def test_the_kinds_of_library_calls(name, kind):
    assert kind_of_operator(name) == kind
