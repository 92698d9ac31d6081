"""Compiles the code that a magic was given, so that its lines lead back to the notebook's cell."""

from __future__ import annotations

import ast
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

from workbench.commands.tracebacks import STAND_IN, MagicSyntaxError, show_as_users
from workbench.compat.dynamo.tracing import is_compiled
from workbench.errors import OptionError
from workbench.record import cells

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
_RETURN_THE_MODULE = ("eval", "train", "to", "cpu", "cuda", "float", "double", "half", "bfloat16")


class _TypedCode:
    """`line` is the number that the first line of `source` gets."""

    def __init__(self, shell: InteractiveShell, source: str, mode: str, line: int) -> None:
        self._shell = shell
        holder = _calling_cell()
        number = (holder and cells.number_of(holder[0])) or shell.execution_count
        source = "\n" * (line - 1) + source
        # A kernel names the file after `raw_code`, and equal code in two cells must not share a name.
        self._file = shell.compile.cache(source, number, raw_code=f"{source}\n# {number}")
        if holder is not None and mode == "eval":
            cells.note_expression(self._file, *holder)
        try:
            self._tree: Any = ast.parse(source, self._file, mode)
        except SyntaxError as error:
            raise MagicSyntaxError(error) from None

    def _run(self, tree: ast.Module | ast.Expression, *namespaces: dict[str, Any]) -> Any:
        mode = "exec" if isinstance(tree, ast.Module) else "eval"
        try:
            code = compile(ast.fix_missing_locations(tree), self._file, mode, dont_inherit=True)
        except SyntaxError as error:  # For example, `return` outside a function.
            raise MagicSyntaxError(error) from None
        try:
            return eval(code, *namespaces)
        except BaseException as error:
            show_as_users(error)
            raise

    def callables(self, namespace: dict[str, Any]) -> list[str]:
        """The names in the code that stand for a module or a function, such as ``model`` or ``net.head``."""
        found = []
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name) and callable(namespace.get(node.id)):
                found.append(node.id)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Subscript):
                found.append(ast.unparse(node.func))
        return found


class CellBody(_TypedCode):
    """The lines below ``%%workbench``."""

    def __init__(self, shell: InteractiveShell, cell: str) -> None:
        self._source = shell.transform_cell(cell)
        dropped = cell[: len(cell) - len(cell.lstrip())].count("\n")
        super().__init__(shell, self._source, "exec", 2 + dropped)

    def run(self) -> object:
        """Runs the cell in the user's namespace, and gives the value that it would have shown."""
        body, namespaces = self._tree.body, (self._shell.user_global_ns, self._shell.user_ns)
        if not body or not isinstance(body[-1], ast.Expr) or self._source.rstrip().endswith(";"):
            return self._run(self._tree, *namespaces)
        self._run(ast.Module(body[:-1], []), *namespaces)
        return self._run(ast.Expression(body[-1].value), *namespaces)


class Expression(_TypedCode):
    """What follows the options of ``%workbench``."""

    def __init__(self, shell: InteractiveShell, text: str, namespace: dict[str, Any]) -> None:
        if not text:
            raise OptionError("%workbench needs an expression, such as model(x).")
        holder = _calling_cell()
        super().__init__(shell, text, "eval", holder[1] if holder else 1)
        self._text, self._namespace = text, namespace

    def call(self) -> Call:
        """Returns the function to profile and its arguments.

        ``model(x)`` profiles `model` on arguments that are evaluated once. An expression that does more, such
        as ``loss_fn(model(x), y)``, is profiled as a whole, as a function of the variables in it.
        """
        whole, namespace = self._tree.body, self._namespace
        self._require_work(whole)
        if isinstance(whole, ast.Call) and self._is_plain_call(whole):
            collect = self._placed("lambda *args, **kwargs: (args, kwargs)")
            arguments = ast.copy_location(ast.Call(collect, whole.args, whole.keywords), whole)
            return self._evaluate(whole.func), *self._evaluate(arguments)
        names = dict.fromkeys(node.id for node in ast.walk(whole) if isinstance(node, ast.Name))
        data = {name: namespace[name] for name in names if name in namespace and _is_data(namespace[name])}
        function = self._placed(f"lambda {', '.join(data)}: None")
        function.body = whole
        fn = self._evaluate(function)
        fn.__name__, fn.__code__ = self._text, fn.__code__.replace(co_name="expression")
        return fn, (), data

    def on_its_line(self, work: Callable[[], Any]) -> Any:
        """Calls `work` from the expression's line, which torch's own layers then count as their caller."""
        code = compile(ast.Expression(self._placed(f"{STAND_IN}()")), self._file, "eval")
        return eval(code, {"__name__": "__main__", STAND_IN: work})

    def _placed(self, text: str) -> Any:
        node = ast.parse(text, mode="eval").body
        for inner in ast.walk(node):
            ast.copy_location(inner, self._tree.body)
        return node

    def _evaluate(self, node: ast.expr) -> Any:
        return self._run(ast.Expression(node), self._namespace)

    def _require_work(self, whole: ast.expr) -> None:
        """Refuses an expression that only names or builds the thing to call."""
        if isinstance(whole, ast.Lambda):
            raise OptionError(f"%workbench needs a call, without the lambda: {ast.unparse(whole.body)}")
        if isinstance(whole, ast.Call):
            is_uncalled = not _calls_in(whole.func) and _makes_a_model(self._evaluate(whole.func))
        elif isinstance(whole, ast.Name | ast.Attribute | ast.Subscript) and not _calls_in(whole):
            is_uncalled = callable(self._evaluate(whole))
        else:
            is_uncalled = False
        if is_uncalled:
            raise OptionError(f"%workbench needs a call with its inputs. Write {ast.unparse(whole)}(x).")
        if isinstance(whole, ast.Name | ast.Constant):
            raise OptionError(f"{ast.unparse(whole)} computes nothing. Write a call, such as model(x).")

    def _is_plain_call(self, call: ast.Call) -> bool:
        """Whether the work to profile is all in the outermost call, and none in its callee or arguments."""

        def names_a_model(callee: ast.expr) -> bool:
            try:
                return not _calls_in(callee) and _is_model(self._evaluate(callee))
            except NameError:  # a comprehension's variable
                return False

        if _calls_in(call.func):
            return False
        inner = _calls_in(call)[1:]
        return not inner or (names_a_model(call.func) and not any(names_a_model(c.func) for c in inner))


def _calling_cell() -> tuple[str, int] | None:
    """The innermost line of a cell that is running, which is the magic's own."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((place for place in places if cells.number_of(place[0]) is not None), None)


def _calls_in(node: ast.AST) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def _is_model(value: object) -> bool:
    return isinstance(getattr(value, "__self__", value), torch.nn.Module) or is_compiled(value)


def _makes_a_model(callee: Any) -> bool:
    """Whether it is ``torch.compile``, a module's class, or a method such as ``model.eval``."""
    if inspect.ismethod(callee) and isinstance(callee.__self__, torch.nn.Module):
        return callee.__name__ in _RETURN_THE_MODULE
    return callee is torch.compile or (inspect.isclass(callee) and issubclass(callee, torch.nn.Module))


def _is_data(value: object) -> bool:
    return not callable(value) and not inspect.ismodule(value)
