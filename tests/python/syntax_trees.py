"""A text's syntax tree as nested lists of a kind, a word and children: from our parser, and from Python's."""

import ast
import functools
import re
import warnings

from bitlathe import _core
from conftest import ROOT

KINDS = re.findall(r"^    (\w+), +//", (ROOT / "src/compiler/lang/syntax.hpp").read_text(), re.MULTILINE)
SIGNS = "Add + Sub - Mult * Div / FloorDiv // Mod % Pow ** LShift << RShift >> BitOr | BitXor ^ BitAnd & MatMult @ "
SIGNS += "And and Or or Not not Invert ~ UAdd + USub - Eq == NotEq != Lt < LtE <= Gt > GtE >= Is is In in"
OPERATORS = dict(re.findall(r"(\S+) (\S+)", SIGNS)) | {"IsNot": "is not", "NotIn": "not in"}


def ours(text):
    def convert(number, word, children):
        kind, word = KINDS[number], word.decode(errors="surrogatepass")
        return [kind, repr(ast.literal_eval(word)) if kind == "number" else word, *(convert(*c) for c in children)]

    return convert(*_core.syntax(text))


def pythons(text):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _tree(ast.parse(text).body)


def _node(kind, word, *children):
    return [kind, word if isinstance(word, str) else OPERATORS[type(word).__name__], *map(_tree, children)]


def _joined(word, parts):
    return functools.reduce(lambda left, right: _node("binary", word, left, right), parts)


def _parameters(given):
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    pairs = zip(given.args + given.kwonlyargs, defaults, strict=True)
    nodes = [_node("parameter", one.arg, one.annotation, default) for one, default in pairs]
    if given.vararg:
        nodes.insert(len(given.args), _node("rest", given.vararg.arg, None, None))
    return _node("tuple", "", *nodes)


def _tree(node):
    match node:
        case None:
            return ["absent", ""]
        case [str(), *_]:
            return node
        case list():
            return _node("block", "", *node)
        case ast.Name(word) | ast.Constant(bool() | None as word):
            return ["name", str(word)]
        case ast.Constant(value):
            return ["string", value] if isinstance(value, str) else ["number", repr(value)]
        case ast.Tuple(items) | ast.List(items):
            return _node("tuple", "", *items)
        case ast.Attribute(value, name):
            return _node("attribute", name, value)
        case ast.Subscript(value, index):
            return _node("subscript", "", value, index)
        case ast.Slice(begin, end, None):
            return _node("slice", "", begin, end)
        case ast.Call(callee, plain, named):
            return _node("call", "", callee, *sorted(plain + named, key=lambda one: (one.lineno, one.col_offset)))
        case ast.keyword(name, value):
            return _node("keyword", name, value)
        case ast.Starred(value):
            return _node("starred", "", value)
        case ast.UnaryOp(operator, operand):
            return _node("unary", operator, operand)
        case ast.BinOp(left, operator, right):
            return _node("binary", operator, left, right)
        case ast.BoolOp(operator, parts):
            return _joined(operator, parts)
        case ast.Compare(first, operators, others):
            links = zip(operators, [first, *others], others, strict=False)
            return _joined("and", [_node("binary", *link) for link in links])
        case ast.IfExp(condition, if_true, if_false):
            return _node("conditional", "", condition, if_true, if_false)
        case ast.ListComp(item, clauses) | ast.GeneratorExp(item, clauses):
            return _node("comprehension", "", item, *clauses)
        case ast.comprehension(target, items, conditions):
            return _node("clause", "", target, items, *(conditions or [None]))
        case ast.Expr(value):
            return _tree(value)
        case ast.Pass():
            return ["block", ""]
        case ast.AnnAssign(target, annotation, value):
            field = [_node("field", target.id, annotation)] if isinstance(target, ast.Name) else []
            return ["block", "", *field, *([_node("assign", "", target, value)] if value else [])]
        case ast.Assign([target], value):
            return _node("assign", "", target, value)
        case ast.AugAssign(target, operator, value):
            return _node("update", operator, target, value)
        case ast.Return() | ast.Break() | ast.Continue():
            return _node("leave", type(node).__name__.lower(), getattr(node, "value", None))
        case ast.If(condition, body, otherwise):
            if ast.unparse(condition) == "__name__ == '__main__'":
                condition, body = ast.Constant(False), []
            is_elif = otherwise and otherwise[0].col_offset == node.col_offset
            return _node("branch", "", condition, body, otherwise[0] if is_elif else otherwise)
        case ast.For(target, items, body, []):
            return _node("for_loop", "", target, items, body)
        case ast.While(condition, body, []):
            return _node("while_loop", "", condition, body)
        case ast.With([item], body):
            return _node("with", "", item.optional_vars, item.context_expr, body)
        case ast.Assert(condition, message):
            return _node("assertion", "", condition, message)
        case ast.FunctionDef(name, given, body, decorators):
            return _node("function", name, _parameters(given), body, *decorators)
        case ast.ClassDef(name, [], [], body, []):
            return _node("class_", name, body)
        case ast.Import([one]):
            return _node("import", one.name, one.asname and ["name", one.asname])
        case ast.ImportFrom(module, names, 0):
            taken = [_node("keyword", one.asname or one.name, ["name", one.name]) for one in names]
            return _node("import_from", module, *taken)
    raise NotImplementedError(f"kernels do not have {ast.dump(node)}")
