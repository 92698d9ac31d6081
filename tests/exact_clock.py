"""A clock that advances only when a backend says so, which makes every measured time exact."""


class Costed:
    """A backend that costs `block_us` for each block in a graph, and `rest_us` for each other layer."""

    now_ns = 0

    def __init__(self, block_us, rest_us, call_us=0):
        self.costs, self.compiled = (block_us, rest_us, call_us), []

    def __call__(self, gm, example_inputs):
        targets = [str(node.target) for node in gm.graph.nodes]
        blocks = targets.count("relu")
        rest = sum("linear" in target for target in targets if "parameters" not in target) - blocks
        self.compiled.append((blocks, rest))

        def run(*inputs):
            Costed.now_ns += 1000 * (blocks * self.costs[0] + rest * self.costs[1] + self.costs[2])
            return gm(*inputs)

        return run


def use_exact_clock(monkeypatch):
    monkeypatch.setattr(
        "workbench.measure.clock.time", type("Clock", (), {"perf_counter_ns": lambda: Costed.now_ns})
    )
