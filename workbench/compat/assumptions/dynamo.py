"""What ``compat/dynamo`` assumes about frame callbacks, cache entries, guards and the compile log."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from workbench.compat.assumptions.compiling import (
    FILE,
    calls_of,
    compiling,
    dynamo_state_restored,
    trace_log_payloads,
)
from workbench.compat.assumptions.registry import (
    Skip,
    assumption,
    expect,
    expect_accepts,
    expect_attributes,
    expect_equal,
    expect_parameters,
    find,
)
from workbench.diagnostics import compile_times, graph_breaks, guard_text, writers
from workbench.diagnostics.frame_trace import FrameTrace

_CAPTURE = "capturing graphs"
_USERS_CACHE = "leaving your own compiled code and recompile limits as they were"
_BREAKS = "the causes and source lines of graph breaks"
_PLAIN_MODULES = "capturing modules that aren't compiled"
_STANDALONE = "measuring graphs and subgraphs under other backends"

_EVAL_FRAME = "torch._dynamo.eval_frame"
_FRAME_CACHE = "torch._C._dynamo.eval_frame"


def _sine(x: Any) -> Any:
    return x.sin()


def _scaled(x: Any, factor: Any) -> Any:
    return x * factor


def _with_break(x: Any) -> Any:
    x = x.sin()
    torch._dynamo.graph_break()
    return x


@contextlib.contextmanager
def _answering(answer: Callable[[Any, Any, Any], Any], backend: Any = None) -> Iterator[None]:
    """Replaces the frame callback of compiled callables with ``answer(callback, frame, cache_entry)``."""
    wrapper_type = find("torch._dynamo.convert_frame.CatchErrorsWrapper")

    class Callback:
        def __init__(self, original: Any) -> None:
            self.original = original
            self._torchdynamo_orig_backend = backend or original

        def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
            return answer(self.original, frame, cache_entry)

    def choose(callback: Any) -> Any:
        return Callback(callback) if isinstance(callback, wrapper_type) else callback

    with mock.patch.object(find(_EVAL_FRAME), "_callback_from_stance", choose):
        yield


@contextlib.contextmanager
def _artifacts(wanted: str) -> Iterator[list[Any]]:
    """Yields a list that collects the payloads which Dynamo logs under this name."""
    payloads: list[Any] = []

    def observe(
        name: str, metadata_fn: Any = dict, *args: Any, payload_fn: Any = None, **kwargs: Any
    ) -> None:
        if name == "artifact" and metadata_fn().get("name") == wanted:
            payloads.append(payload_fn())

    with calls_of(find("torch._logging"), "trace_structured", observe):
        yield payloads


@assumption(_CAPTURE)
def callback_is_requested_on_each_call() -> None:
    eval_frame, callers = find(_EVAL_FRAME), []
    wrapper_type = find("torch._dynamo.convert_frame.CatchErrorsWrapper")

    def choose(callback: Any) -> Any:
        if isinstance(callback, wrapper_type):
            code = sys._getframe(1).f_code
            callers.append((code.co_name, code.co_filename))
        return callback

    with compiling(_sine) as compiled, mock.patch.object(eval_frame, "_callback_from_stance", choose):
        for _ in range(3):
            compiled.call(torch.ones(2))
    expect_equal("the requests in three calls", callers, [("compile_wrapper", eval_frame.__file__)] * 3)


@assumption(_CAPTURE)
def compile_wrapper_runs_its_cleanups_on_return() -> None:
    events = []

    def choose(callback: Any) -> None:
        sys._getframe(1).f_locals["cleanups"].append(lambda: events.append("cleanup"))

    with (
        compiling(lambda: events.append("call")) as compiled,
        mock.patch.object(find(_EVAL_FRAME), "_callback_from_stance", choose),
    ):
        compiled.call()
    expect_equal("the order of events", events, ["call", "cleanup"])


@assumption("the eager baseline of code that is already compiled")
def no_callback_means_eager() -> None:
    def choose(callback: Any) -> None:
        getattr(find(_FRAME_CACHE), "set_fullgraph_compiled_frame_count", int)(-1)

    with (
        compiling(_sine, fullgraph=True) as compiled,
        mock.patch.object(find(_EVAL_FRAME), "_callback_from_stance", choose),
    ):
        compiled.call(torch.ones(2))
    expect_equal("the number of graphs", len(compiled.graphs), 0)


@assumption(_CAPTURE)
def callback_can_be_copied_with_another_backend() -> None:
    convert_frame, graphs, results = find("torch._dynamo.convert_frame"), [], []

    def other_backend(graph: Any, example_inputs: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    def answer(original: Any, frame: Any, entry: Any) -> Any:
        converter = original._torchdynamo_orig_backend
        copy = convert_frame.CatchErrorsWrapper(converter._clone_with_backend(other_backend), original.hooks)
        results.append((converter, copy(frame, entry, {})))
        return results[-1][1]

    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
        with _answering(answer, other_backend):
            compiled.call(torch.ones(2))
            compiled.call(torch.ones(2))
        compiled.call(torch.ones(2))
        backends = [entry.backend for entry in compiled.cache_entries()]
    expect_equal("the graphs of each backend", (len(compiled.graphs), len(graphs)), (1, 1))
    expect_equal("the cache entries of the other backend", backends.count(other_backend), 1)
    converter, result = results[0]
    expect(isinstance(converter, convert_frame.ConvertFrame), "the converter that allows breaks has changed")
    users = find(f"{_EVAL_FRAME}.innermost_backend")(converter._torchdynamo_orig_backend)
    expect_equal("the user's backend", getattr(users, "compiler_fn", users), compiled._record)
    expect_attributes(result.guarded_code, "code", "compile_id", "guard_manager")
    expect_attributes(result.frame_exec_strategy, "cur_action")


@assumption(_CAPTURE)
def frame_can_run_eagerly_without_being_marked() -> None:
    skipped = dataclasses.replace(find("torch._dynamo.types.ConvertFrameReturn")(), apply_to_code=False)
    with compiling(_sine) as compiled:
        with _answering(lambda *_: skipped):
            compiled.call(torch.ones(2))
        expect_equal("the graphs of a skipped frame", len(compiled.graphs), 0)
        compiled.call(torch.ones(2))
    expect_equal("the graphs of the next call", len(compiled.graphs), 1)


@assumption("the time that graph breaks cost")
def callback_result_is_held_while_the_frame_runs() -> None:
    skipped = dataclasses.replace(find("torch._dynamo.types.ConvertFrameReturn")(), apply_to_code=False)
    references = []

    class Result:
        pass

    def answer(*_: Any) -> Any:
        result = Result()
        vars(result).update(vars(skipped))
        references.append(weakref.ref(result))
        return result

    with compiling(lambda: references[0]() is not None) as compiled, _answering(answer):
        expect(compiled.call(), "the result was freed before the frame ran")
    expect(references[0]() is None, "the result was still alive after the frame had ended")


@assumption("counting how often each graph and graph break is reached")
def epilogue_guard_runs_only_on_a_match() -> None:
    matches = []

    def count(frame_locals: object) -> bool:
        matches.append(frame_locals)
        return True

    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
        compiled.cache_entries()[0].guard_manager.root.add_epilogue_lambda_guard(count, ["count"], None)
        compiled.call(torch.ones(2))
        compiled.call(torch.ones(2, dtype=torch.float64))
    expect_equal("the runs of the guard in one matching and one other call", len(matches), 1)


@assumption("the finding that a function reached the recompile limit")
def frame_at_the_recompile_limit_is_run_only() -> None:
    results = []

    def answer(original: Any, frame: Any, entry: Any) -> Any:
        results.append(original(frame, entry, {}))
        return results[-1]

    with (
        compiling(_sine) as compiled,
        find("torch._dynamo.config").patch(recompile_limit=1),
        _answering(answer),
    ):
        compiled.call(torch.ones(2))
        compiled.call(torch.ones(2, dtype=torch.float64))
    run_only = find("torch._dynamo.types.FrameAction.RUN_ONLY")
    expect_equal("the frame's action", results[-1].frame_exec_strategy.cur_action, run_only)


@assumption(_USERS_CACHE)
def entry_with_an_unknown_matched_object_is_not_counted() -> None:
    with compiling(_sine) as compiled, find("torch._dynamo.config").patch(recompile_limit=1):
        compiled.call(torch.ones(2))
        compiled.cache_entries()[0].guard_manager.id_matched_objs["<no local>"] = weakref.ref(torch)
        compiled.call(torch.ones(2, dtype=torch.float64))
    expect_equal("the graphs under a limit of 1", len(compiled.graphs), 2)


@assumption(_USERS_CACHE)
def cache_entry_can_be_invalidated() -> None:
    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
        (entry,) = compiled.cache_entries()
        deleted = find("torch._dynamo.guards.DeletedGuardManagerWrapper")("a check")
        deleted.id_matched_objs["<no local>"] = weakref.ref(torch)
        if invalidate := getattr(find(_FRAME_CACHE), "_invalidate_cache_entry", None):  # as in torch 2.16
            invalidate(entry.guard_manager, deleted)
        else:
            entry.guard_manager.extra_state.invalidate(entry, deleted)
        compiled.call(torch.ones(2))
    expect_equal("the graphs after the entry was invalidated", len(compiled.graphs), 2)


@assumption(_USERS_CACHE)
def reset_code_removes_all_entries() -> None:
    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
        find(f"{_FRAME_CACHE}.reset_code")(compiled.code)
        expect_equal("the entries that are left", compiled.cache_entries(), [])


@assumption(_USERS_CACHE)
def recompile_regions_have_separate_entries() -> None:
    frame_cache = find(_FRAME_CACHE)
    if not hasattr(frame_cache, "set_eval_frame_isolate_recompiles_id"):
        raise Skip("this torch has no isolated recompile regions, and the workbench does without them")
    before = frame_cache.get_eval_frame_isolate_recompiles_id()
    region = next(find(f"{_EVAL_FRAME}._next_isolate_recompiles_id"))
    wrapper_type = find("torch._dynamo.convert_frame.CatchErrorsWrapper")

    def choose(callback: Any) -> Any:
        if isinstance(callback, wrapper_type):
            frame_cache.set_eval_frame_isolate_recompiles_id(region)
        return callback

    with compiling(_sine) as compiled:
        with mock.patch.object(find(_EVAL_FRAME), "_callback_from_stance", choose):
            compiled.call(torch.ones(2))
        after = frame_cache.get_eval_frame_isolate_recompiles_id()
        frame_cache.set_eval_frame_isolate_recompiles_id(before)
        compiled.call(torch.ones(2))
        expect_equal("the entries of both regions", len(compiled.cache_entries()), 2)
    expect_equal("the region after the call", after, before)


@assumption("leaving Dynamo's history of your shapes as it was")
def shape_history_is_one_global() -> None:
    pgo = find("torch._dynamo.pgo")
    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
        with mock.patch.object(pgo, "_CODE_STATE", None):
            compiled.call(torch.ones(3))
        compiled.call(torch.ones(4))
    # A graph with a dynamic size has that size as a second input.
    inputs = [len(graph.graph.find_nodes(op="placeholder")) for graph in compiled.graphs]
    expect_equal("the inputs of the first graph, one without history and one with it", inputs, [1, 1, 2])


@assumption("freeing your model after a run")
def installed_globals_have_cleanup_hooks() -> None:
    results = []

    def answer(original: Any, frame: Any, entry: Any) -> Any:
        results.append(original(frame, entry, {}))
        return results[-1]

    with compiling(_sine) as compiled, _answering(answer):
        compiled.call(torch.ones(2))
        hooks = find("torch._dynamo.utils.CleanupManager").instance.get(results[0].guarded_code.code, [])
        expect(hooks, "the compiled code has no cleanup hooks")
        while hooks:
            if (hook := hooks.pop()).name in hook.scope:
                hook()
    left = [name for name in compiled.globals if name.startswith("__compiled_fn")]
    expect_equal("the compiled functions left among the globals", left, [])


@assumption(_BREAKS)
def graph_break_is_logged_with_its_line() -> None:
    with compiling(_with_break) as compiled, _artifacts("dynamo_graph_break_reason") as texts:
        compiled.call(torch.ones(2))
    expect(texts, "no artifact named dynamo_graph_break_reason was logged")
    trace = FrameTrace(compiled.code, is_users=True, backend="eager", wrapped_id=None)
    report = graph_breaks.read_report(texts[0], trace)
    expect_equal("the break's place", (report.file, report.line), (FILE, compiled.code.co_firstlineno + 2))
    expect("graph_break" in report.title, f"the break's title was read as {report.title!r}")
    expect(report.detail != report.title, "the break's explanation wasn't found")


@assumption(_BREAKS)
def unsupported_code_raises_with_the_users_stack() -> None:
    with compiling(_with_break, fullgraph=True) as compiled:
        try:
            compiled.call(torch.ones(2))
        except find("torch._dynamo.exc.Unsupported") as error:
            expect(FILE in str(error).partition("from user code:")[2], "the message has no user stack")
            expect(getattr(error, "real_stack", None), "the error has no real_stack")
        else:
            expect(False, "a graph break under fullgraph=True raised nothing")


@assumption("reporting the errors of a compile")
def backend_error_is_logged_and_wrapped() -> None:
    cause, raised = ValueError("a check"), []

    def backend(graph: Any, example_inputs: Any) -> Any:
        raise cause

    def observe(name: str, metadata_fn: Any = dict, *args: Any, **kwargs: Any) -> None:
        if name == "artifact" and metadata_fn().get("name") == "dynamo_error":
            raised.append(sys.exc_info()[1])

    with (
        compiling(_sine, backend) as compiled,
        calls_of(find("torch._logging"), "trace_structured", observe),
        contextlib.suppress(find("torch._dynamo.exc.TorchDynamoException")),
    ):
        compiled.call(torch.ones(2))
    inner = [getattr(error, "inner_exception", None) for error in raised]
    expect_equal("the inner exceptions while dynamo_error was logged", inner, [cause])


@assumption("the causes of recompiles")
def guard_texts_parse() -> None:
    x = torch.ones(2, 2)
    changes = [
        (("shape", "x"), (torch.ones(3, 2), 2)),
        (("dimensions", "x"), (torch.ones(2), 2)),
        (("dtype", "x"), (x.double(), 2)),
        (("strides", "x"), (x.t(), 2)),
        (("requires-grad", "x"), (x.clone().requires_grad_(), 2)),
        (("python-value", "factor"), (x, 3)),
    ]
    with compiling(_scaled, dynamic=False) as compiled, _artifacts("recompile_reasons") as payloads:

        def cause_against_first_compile(*args: Any) -> tuple[str, str | None]:
            payloads.clear()
            compiled.call(*args)
            expect(payloads, "no artifact named recompile_reasons was logged")
            texts = [payloads[0]] if isinstance(payloads[0], str) else payloads[0]
            # One text may hold the failed guards of several compiles, each on a line that starts with its id.
            lines = (line for text in texts for line in text.splitlines() or [""])
            guards = (guard for guard in map(guard_text.read, lines) if guard.compile_id)
            first = next((guard for guard in guards if str(guard.compile_id).endswith("/0")), None)
            return (first.cause, first.subject) if first else (f"no compile id in {texts}", None)

        compiled.call(x, 2)
        for expected, args in changes:
            expect_equal("the cause and its subject", cause_against_first_compile(*args), expected)
        with torch.no_grad():
            expect_equal("the cause", cause_against_first_compile(x, 2)[0], "grad-mode")


def _appends(x: torch.Tensor, items: list[torch.Tensor]) -> None:
    items.append(x.sin())


@assumption("naming the line of compiled code that changes a guarded value")
def side_effects_are_logged_with_their_lines() -> None:
    with compiling(_appends) as compiled, _artifacts("dynamo_side_effects") as texts:
        compiled.call(torch.ones(2), [])
    writer = writers.in_traced_code("items", "\n".join(texts))
    expect_equal(
        "the line", writer and writer.source and writer.source.line, compiled.code.co_firstlineno + 1
    )


@assumption("measuring a step in which Dynamo goes on without the backend")
def dynamo_survives_a_backends_data_dependent_shape() -> None:
    survived = find("torch._dynamo.exc.exceptions_allowed_to_be_fallback")
    error = find("torch._subclasses.fake_tensor.DynamicOutputShapeException")
    expect(error in survived, "DynamicOutputShapeException is no longer among them")


@assumption("the generated code of AOTAutograd's backends")
def aot_graphs_are_in_the_trace_log() -> None:
    with compiling(_sine, "aot_eager") as compiled, trace_log_payloads() as payloads:
        compiled.call(torch.ones(2))
        compiled.call(torch.ones(2, requires_grad=True)).sum().backward()
    missing = {"aot_inference_graph", "aot_forward_graph", "aot_backward_graph"} - payloads.keys()
    expect(not missing, f"the log has no {', '.join(sorted(missing))}")


@assumption("the memory of compiled optimizer steps")
def graphs_carry_their_compile_id() -> None:
    with compiling(_sine) as compiled:
        compiled.call(torch.ones(2))
    expect(compiled.graphs[0].meta.get("dynamo_compile_id") is not None, "the graph has no dynamo_compile_id")


@assumption("compile time by phase")
def compile_phases_are_timed() -> None:
    logger_type, phases = find("torch._dynamo.utils.ChromiumEventLogger"), {}
    first = ("self", "event_name", "time_ns", "metadata", "start_time_ns")
    expect_parameters(logger_type.log_event_end, *first, "log_pt2_compile_event", "compile_id")
    current_id = find("torch._guards.CompileContext.current_compile_id")

    def observe(
        logger: Any,
        event_name: str,
        time_ns: int,
        metadata: Any,
        start_time_ns: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        phases[compile_times.phase_of(event_name)] = start_time_ns, time_ns, current_id()

    with compiling(_sine, "aot_eager") as compiled, calls_of(logger_type, "log_event_end", observe):
        before_ns = time.time_ns()
        compiled.call(torch.ones(2))
    missing = {"tracing", "guards", "backend", "aot_autograd"} - phases.keys()
    expect(not missing, f"no event was logged for {', '.join(sorted(missing))}")
    start_ns, end_ns, compile_id = phases["backend"]
    expect(
        before_ns <= start_ns <= end_ns <= time.time_ns(), "the events aren't on the clock of time.time_ns"
    )
    expect(compile_id, "there is no current compile id while the backend runs")


@assumption("keeping the workbench's own functions out of your graphs")
def code_can_be_marked_as_skipped() -> None:
    types = find("torch._dynamo.types")
    strategy = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    with compiling(_sine) as first, compiling(_sine) as second:
        find(f"{_EVAL_FRAME}.skip_code")(first.code)
        find(f"{_FRAME_CACHE}.set_code_exec_strategy")(second.code, strategy)
        first.call(torch.ones(2))
        second.call(torch.ones(2))
    expect_equal("the graphs of skipped code", len(first.graphs + second.graphs), 0)
    expect(callable(find("torch._dynamo.disable")), "torch._dynamo.disable can't be called")


@assumption(_CAPTURE)
def torch_layers_enter_through_one_wrapper() -> None:
    seen = []
    skipped = dataclasses.replace(find("torch._dynamo.types.ConvertFrameReturn")(), apply_to_code=False)

    def answer(original: Any, frame: Any, entry: Any) -> Any:
        seen.append((frame.f_code.co_filename, frame.f_locals.get("fn")))
        return skipped

    layer = torch.nn.ReLU()
    with dynamo_state_restored(), _answering(answer):
        compiled: Any = torch.compile(layer, backend=lambda graph, example_inputs: graph.forward)
        compiled(torch.ones(2))
    expect(isinstance(compiled, find(f"{_EVAL_FRAME}.OptimizedModule")), "it is no OptimizedModule")
    expect(compiled._orig_mod is layer, "_orig_mod isn't the module that was compiled")
    expect_equal("the first frame", seen[:1], [(find("torch._dynamo.external_utils").__file__, layer)])
    is_skipped = find("torch._dynamo.trace_rules.check")
    expect(is_skipped(torch.compile.__code__), "trace_rules.check says that torch.compile itself is traced")
    expect(not is_skipped(_sine.__code__), "trace_rules.check says that plain user code is skipped")


@assumption(_PLAIN_MODULES)
def module_compile_sets_compiled_call_impl() -> None:
    layer = torch.nn.ReLU()
    with dynamo_state_restored():
        layer.compile(backend=lambda graph, example_inputs: graph.forward)
    expect(vars(layer).get("_compiled_call_impl"), "Module.compile() no longer sets _compiled_call_impl")


@assumption(_PLAIN_MODULES)
def tracing_and_transforms_can_be_detected() -> None:
    expect_equal("the frame callback outside Dynamo", find(f"{_FRAME_CACHE}.get_eval_frame_callback")(), None)
    expect(not find("torch._C._is_tracing")(), "_is_tracing is true outside torch.jit.trace")
    is_active, seen = find("torch._C._are_functorch_transforms_active"), []

    def note(x: Any) -> Any:
        seen.append(is_active())
        return x

    torch.vmap(note)(note(torch.ones(2)))
    expect_equal("whether a transform is active outside and inside vmap", seen, [False, True])


@assumption("capturing code that uses torch.cond or flex_attention")
def higher_order_operators_mark_their_own_compiles() -> None:
    utils = find("torch._higher_order_ops.utils")
    if not hasattr(utils, "_in_hop_compile"):
        raise Skip("this torch has no _in_hop_compile, and the workbench does without it")
    expect(not utils._in_hop_compile(), "_in_hop_compile is true outside any operator")


@assumption(_CAPTURE)
def settings_and_exceptions_exist() -> None:
    config = find("torch._dynamo.config")
    expect_attributes(config, "recompile_limit", "accumulated_recompile_limit", "assume_static_by_default")
    expect_attributes(config, "disable", "skip_nnmodule_hook_guards", "patch")
    expect(isinstance(config.ignore_logger_methods, set), "config.ignore_logger_methods is no set")
    exceptions = ("TorchDynamoException", "Unsupported", "UserError", "RestartAnalysis")
    expect_attributes(find("torch._dynamo.exc"), *exceptions, "FailOnRecompileLimitHit")
    with torch.compiler.set_stance("force_eager"):
        expect_equal("the stance", find(f"{_EVAL_FRAME}._stance").stance, "force_eager")


@assumption("the Thunder backends")
def lazy_graph_modules_can_be_turned_off() -> None:
    lazy = find("torch.fx._lazy_graph_module")
    with compiling(_sine) as compiled, lazy._force_skip_lazy_graph_module():
        compiled.call(torch.ones(2))
    expect(not isinstance(compiled.graphs[0], lazy._LazyGraphModule), "the backend still got a lazy graph")


@assumption(_STANDALONE)
def backend_compiles_with_dynamic_sizes_outside_dynamo() -> None:
    shapes, guards = find("torch.fx.experimental.symbolic_shapes"), find("torch._guards")
    shape_env = shapes.ShapeEnv()
    context = guards.TracingContext(find("torch._subclasses.FakeTensorMode")(shape_env=shape_env))
    x, source = torch.ones(4, 5), find("torch._dynamo.source.LocalSource")("x")
    sizes = [shapes.DimDynamic.DUCK, shapes.DimDynamic.STATIC]
    known = shapes.StatefulSymbolicContext(dynamic_sizes=sizes, tensor_source=source)
    context.tensor_to_context[x] = known
    fake = context.fake_mode.from_tensor(x, source=known.tensor_source, symbolic_context=known)
    module: Any = torch.fx.symbolic_trace(lambda x: (x.sin(),))
    module.meta["dynamo_compile_id"], module._param_name_to_source = None, {}
    module.graph.find_nodes(op="placeholder")[0]._dynamo_source = source
    with dynamo_state_restored(), guards.tracing(context):
        compiled = find("torch._dynamo.lookup_backend")("aot_eager")(module, [x])
    expect_equal("the shape of the result for another size", compiled(torch.ones(7, 5))[0].shape, (7, 5))
    code = shape_env.produce_guards_expression([fake], ignore_static=False)
    accepted = [shape_env.evaluate_guards_expression(code, [torch.ones(7, size)]) for size in (5, 6)]
    expect_equal("whether the guards accept another dynamic and another static size", accepted, [True, False])


@assumption(_STANDALONE)
def integers_and_subclasses_can_be_made_symbolic() -> None:
    shapes, sources = find("torch.fx.experimental.symbolic_shapes"), find("torch._dynamo.source")
    shape_env, source = shapes.ShapeEnv(), sources.AttrSource(sources.LocalSource("x"), "size")
    symbol = shape_env.create_unspecified_symbol(4, source, shapes.DimDynamic.DUCK)
    size = shape_env.create_symintnode(symbol, hint=4, source=source)
    expect(isinstance(size, torch.SymInt), f"create_symintnode gave {type(size).__name__}")
    expect_accepts(shapes.SubclassSymbolicContext, dynamic_sizes=[], tensor_source=source, inner_contexts={})
