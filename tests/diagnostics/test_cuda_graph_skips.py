import logging

import pytest
import torch
from torch._inductor import cudagraph_utils

import workbench as wb
from tests.models import finding, line_of, profile
from workbench.compat.inductor import cuda_graph_skips
from workbench.diagnostics.cuda_graph_skips import skip_findings

STACK = '  File "/home/me/net.py", line 12, in forward\n    x.add_(1)\n'


def doubled(x):
    return x * 2


def test_torchs_message_for_a_changed_input_gives_the_line_and_a_cure():
    placeholder, skips = cudagraph_utils.PlaceholderInfo("arg0_1", None, [], STACK), []
    with cuda_graph_skips.listening(skips):
        for _ in range(2):
            logging.getLogger(cudagraph_utils.cudagraphs_log.name).warning(
                "skipping cudagraphs due to %s", cudagraph_utils.get_mutation_stack_trace([placeholder], [0])
            )
    (found,) = skip_findings("inductor", skips, "cuda:0")
    assert found.message.endswith("Torch's own reason is: mutated inputs (1 instances).")
    assert (found.file, found.line) == ("/home/me/net.py", 12) and "in place" in found.fix
    assert not cudagraph_utils.cudagraphs_log.filters


def test_a_skip_without_a_reason_says_so():
    (found,) = skip_findings("inductor", [], "cuda:0")
    assert "logged no reason" in found.message


def test_a_backend_on_the_cpu_has_torchs_reason():
    message = finding(
        profile(doubled, torch.ones(2), backends=("eager", "cudagraphs")), "no-cuda-graphs"
    ).message
    assert message.startswith("cudagraphs ") and "runs on cpu" in message and "cpu device (" in message


def test_the_jobs_own_compile_has_torchs_reason():
    compiled = torch.compile(doubled, backend="cudagraphs")
    with wb.capture(backends=(), trace=False, memory=False) as recording:
        compiled(torch.ones(2))
    message = finding(recording.run, "no-cuda-graphs").message
    assert message.startswith("The job's own torch.compile") and "cpu device (" in message


@pytest.mark.slow
def test_a_cut_in_inductors_graph_has_its_reason_and_line():
    skips = []
    with torch._inductor.config.patch(force_disable_caches=True), cuda_graph_skips.listening(skips):
        torch.compile(doubled, mode="reduce-overhead")(torch.ones(2))
    (found,) = skip_findings("inductor", skips, "cuda:0")
    assert found.message.endswith("a part of a graph without CUDA graphs. Torch's own reason is: cpu ops.")
    assert (found.file, found.line) == (__file__, line_of(doubled, "x * 2"))


def on_the_host(x, table):
    return x * 2, table.cumsum(0)


@pytest.mark.cuda
def test_on_a_gpu_the_line_that_stays_on_the_cpu_is_named():
    with torch._inductor.config.patch(force_disable_caches=True):
        run = profile(
            on_the_host,
            torch.ones(8, device="cuda"),
            torch.ones(8),
            backends=("eager", "inductor-reduce-overhead"),
        )
    found = finding(run, "no-cuda-graphs")
    assert "cpu" in found.message and found.line == line_of(on_the_host, "cumsum")
