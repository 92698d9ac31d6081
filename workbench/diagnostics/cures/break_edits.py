"""Writes the edit that removes a graph break, for the common forms of the user's line."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable

from workbench.diagnostics.cures.statements import Edit, Hunk, Statement, name_called_by

_IF_EAGER = "if not torch.compiler.is_compiling()"
_REPORTS = re.compile(r"print|debug|info|warn(ing)?(_once)?|error|critical|exception|log")


def edit_for(cause: str, file: str | None, line: int | None, detail: str) -> Edit | None:
    """`detail` is Dynamo's explanation of the break."""
    if (cause not in _EDITS and cause != "untraceable") or (statement := Statement.at(file, line)) is None:
        return None
    return _passed_in(statement, detail) if cause == "untraceable" else _EDITS[cause](statement)


def _is_report(node: ast.stmt) -> bool:
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and _REPORTS.fullmatch(name_called_by(call)) is not None


def _only_in_eager(statement: Statement) -> Edit | None:
    if not (_is_report(statement.node) or isinstance(statement.node, ast.Assert)):
        return None
    return statement.replaced_by(f"{_IF_EAGER}:", *(f"    {text}" for text in statement.own_lines()))


def _kept_as_tensor(statement: Statement) -> Edit | None:
    if edit := _only_in_eager(statement) or _without_branch(statement):
        return edit
    calls = statement.calls()
    tensors = {c: c.func.value for c in calls if _is_item(c) and isinstance(c.func, ast.Attribute)}
    floats = [call for call in calls if ast.unparse(call.func) == "float" and len(call.args) == 1]
    if not tensors and len(floats) == 1:
        tensors = {floats[0]: floats[0].args[0]}
    elif floats or any(_is_item(part) for tensor in tensors.values() for part in ast.walk(tensor)):
        return None
    if not tensors or not _is_only_computed_with(list(tensors), statement.function or statement.module):
        return None
    return statement.with_expressions({c: f"{statement.as_operand(t)}.detach()" for c, t in tensors.items()})


def _is_only_computed_with(numbers: list[ast.expr], scope: ast.AST) -> bool:
    """Follows the numbers through variables. A tensor in a condition or a call would only move the break."""
    parents = {child: node for node in ast.walk(scope) for child in ast.iter_child_nodes(node)}
    loads = [node for node in parents if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    pending = list[ast.AST](numbers)
    for node in pending:
        while isinstance(parent := parents[node], ast.BinOp | ast.UnaryOp | ast.Tuple | ast.Dict):
            node = parent
        if isinstance(parent, ast.Assign):
            names = {ast.unparse(target) for target in parent.targets}
            later = (load for load in loads if load.id in names and load.lineno > parent.lineno)
            pending += [load for load in later if load not in pending]
        elif not isinstance(parent, ast.Return | ast.AugAssign | ast.Attribute) and not (
            isinstance(parent, ast.Call) and name_called_by(parent) == "append"
        ):
            return False
    return True


def _is_item(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and name_called_by(node) == "item" and not node.args


class _WithoutItem(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.func.value if _is_item(node) and isinstance(node.func, ast.Attribute) else node


def _is_harmless(value: ast.expr) -> bool:
    """Whether it may be computed on the branch that isn't taken: it keeps the shape, and can't give NaN."""
    match value:
        case ast.Name() | ast.Attribute() | ast.Constant(value=int() | float()):
            return True
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
            return _is_harmless(left) and _is_harmless(right)
        case ast.BinOp(inner, ast.Div(), ast.Constant()) | ast.UnaryOp(ast.USub(), inner):
            return _is_harmless(inner)
        case ast.Call(ast.Attribute(inner, "sin" | "cos" | "tanh" | "relu" | "sigmoid" | "abs"), [], []):
            return _is_harmless(inner)
    return False


def _where(test: ast.expr, chosen: ast.expr, otherwise: ast.expr) -> str | None:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _where(test.operand, otherwise, chosen)
    is_boolean = isinstance(test, ast.Call) and name_called_by(test) in ("any", "all")
    is_boolean |= isinstance(test, ast.Compare) and len(test.ops) == 1
    names = [{part.id for part in ast.walk(v) if isinstance(part, ast.Name)} for v in (chosen, otherwise)]
    if not (is_boolean and _is_harmless(chosen) and _is_harmless(otherwise) and names[0] & names[1]):
        return None
    condition = ast.unparse(_WithoutItem().visit(copy.deepcopy(test)))
    return f"torch.where({condition}, {ast.unparse(chosen)}, {ast.unparse(otherwise)})"


def _assigned(body: list[ast.stmt]) -> tuple[str, ast.expr] | None:
    """For a body of one assignment or return, the text before its value, and the value."""
    match body:
        case [ast.Return(value=ast.expr() as value)]:
            return "return ", value
        case [ast.Assign(targets=[ast.Name() | ast.Attribute() as target], value=value)]:
            return f"{ast.unparse(target)} = ", value
        case [ast.AugAssign(target=ast.Name() | ast.Attribute() as target, op=operator, value=value)]:
            return f"{ast.unparse(target)} = ", ast.BinOp(target, operator, value)
    return None


def _without_branch(statement: Statement) -> Edit | None:
    node = statement.node
    if not isinstance(node, ast.If):
        choices = [part for part in statement.expressions() if isinstance(part, ast.IfExp)]
        if len(choices) == 1 and (text := _where(choices[0].test, choices[0].body, choices[0].orelse)):
            return statement.with_expressions({choices[0]: text})
        return _only_in_eager(statement)
    if not node.orelse and all(isinstance(each, ast.Raise) or _is_report(each) for each in node.body):
        test = statement.source_of(node.test)
        test = f"({test})" if isinstance(node.test, ast.BoolOp | ast.IfExp | ast.NamedExpr) else test
        return statement.with_expressions({node.test: f"{_IF_EAGER.removeprefix('if ')} and {test}"})
    if (chosen := _assigned(node.body)) is None:
        return None
    start, otherwise = chosen[0], _assigned(node.orelse)
    if not node.orelse and start != "return ":
        otherwise = start, ast.parse(start.removesuffix(" = "), mode="eval").body
    if otherwise is not None and otherwise[0] == start:
        text = _where(node.test, chosen[1], otherwise[1])
        return statement.replaced_by(start + text) if text else None
    return _without_early_return(statement, node, chosen[1]) if start == "return " else None


def _without_early_return(statement: Statement, node: ast.If, chosen: ast.expr) -> Edit | None:
    match statement.function.body[-2:] if statement.function and not node.orelse else None:
        case [first, ast.Return(value=ast.expr() as otherwise) as last] if first is node:
            text = _where(node.test, chosen, otherwise)
            if edit := text and statement.replaced_by(f"return {text}"):
                old = statement.lines[node.lineno - 1 : last.end_lineno]
                return Edit((Hunk(node.lineno, old, edit.hunks[0].new),))
    return None


def _with_mask(statement: Statement) -> Edit | None:
    """Rewrites ``x[x > 0].sum()`` and its mean. Any other mask may have fewer dimensions than `x`."""
    for call in statement.calls():
        match call:
            case ast.Call(
                func=ast.Attribute(
                    value=ast.Subscript(value=values, slice=index), attr="sum" | "mean" as how
                ),
                args=[],
                keywords=[],
            ) if _compares_with_a_constant(index, values):
                text = f"torch.where({statement.source_of(index)}, {statement.source_of(values)}, 0).sum()"
                mean = f"({text} / {statement.as_operand(index)}.sum())"
                return statement.with_expressions({call: text if how == "sum" else mean})
    return None


def _compares_with_a_constant(mask: ast.expr, values: ast.expr) -> bool:
    match mask:
        case ast.Compare(left, [_], [ast.Constant() | ast.UnaryOp(_, ast.Constant())]):
            return ast.dump(left) == ast.dump(values)
    return False


def _without_call(statement: Statement) -> Edit | None:
    if not isinstance(statement.node, ast.Expr):
        return None
    bodies = (getattr(node, name, None) for node in ast.walk(statement.module) for name in ("body", "orelse"))
    return statement.replaced_by(*(["pass"] if [statement.node] in bodies else []))


def _without_decorator(statement: Statement) -> Edit | None:
    called = set(map(name_called_by, statement.calls()))
    decorators = [
        decorator
        for node in ast.walk(statement.module)
        if isinstance(node, ast.FunctionDef) and node.name in called
        for decorator in node.decorator_list
        if re.search(r"\bdisable(\(|$)", ast.unparse(decorator)) and decorator.lineno == decorator.end_lineno
    ]
    if len(decorators) != 1:
        return None
    old = statement.lines[decorators[0].lineno - 1 : decorators[0].lineno + 1]
    return Edit((Hunk(decorators[0].lineno, old, old[1:]),))


def _passed_in(statement: Statement, detail: str) -> Edit | None:
    """Makes a new parameter of a call that needs none of the function's values, such as ``time.time()``."""
    function = statement.function
    if function is None or isinstance(statement.node, ast.Expr):
        return None
    own = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    own |= {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    calls = [
        call
        for call in statement.calls()
        if re.search(rf"[`.]{re.escape(name_called_by(call))}\b", detail)
        and not any(isinstance(part, ast.Name) and part.id in own for part in ast.walk(call))
    ]
    parameters = function.args
    header = re.fullmatch(r"(.*\(.*?)(\)( *->.*)?:)", statement.lines[function.lineno - 1])
    has_optional = parameters.defaults or parameters.vararg or parameters.kwonlyargs or parameters.kwarg
    if len(calls) != 1 or header is None or has_optional or not parameters.args:
        return None
    if sum(ast.dump(node) == ast.dump(calls[0]) for node in ast.walk(function)) > 1:
        return None  # It may measure something between its calls.
    name = f"{name_called_by(calls[0])}_result"
    signature = Hunk(function.lineno, (header[0],), (f"{header[1]}, {name}{header[2]}",))
    edit = statement.with_expressions({calls[0]: name})
    return edit and Edit((signature, *edit.hunks))


_EDITS: dict[str, Callable[[Statement], Edit | None]] = {
    "item": _kept_as_tensor,
    "branch": _without_branch,
    "data-shape": _with_mask,
    "print": _only_in_eager,
    "logging": _only_in_eager,
    "explicit": _without_call,
    "disabled": _without_decorator,
}
