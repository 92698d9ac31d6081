from gpu_check import run_tables
from tests.traces import imported, kernel, launch


def test_launches_of_kernels_and_graphs_are_matched_with_their_work_on_the_gpu(tmp_path):
    events = [
        launch(10, 1),
        kernel("add", 12, 2, 1),
        launch(20, 2, "cudaGraphLaunch"),
        kernel("replayed", 22, 2, 2),
        launch(30, 3, "cuLaunchKernel"),
        launch(40, 4, "cudaDeviceSynchronize"),
    ]
    assert run_tables.launches_without_kernel(imported(tmp_path, events).events) == (1, 3)
