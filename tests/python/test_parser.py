"""Our parser reads a text as Python's does, or refuses it."""

import contextlib
import unicodedata

import pytest
from bitlathe.errors import CompileError
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from syntax_trees import ours, pythons

FILES = sorted(ROOT.glob("kernels/**/*.py"))
FILES += sorted(file for file in ROOT.glob("examples/*.py") if "@bl.kernel" in file.read_text("utf-8"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_every_kernel_file(file):
    text = file.read_text("utf-8")
    assert ours(text) == pythons(text)


@pytest.mark.parametrize(
    "text",
    [
        "[(v for v in x)], [v for v in x], (v,), [v], (), f(v for u, v in x if u for w in v)",
        r'"\a\b\f\r\v\0\18\101\777\x41\xe4\u6743\U0001F600\ud800\q\\\'\"" ' + "'a\\\nb' '''\n\"'''",
        "0, 00, 0_0, 1_000, 0x_fF, 0o17, 0b1_0, 1., .5, 01.5, 1e3, 1_0.0_1E-0_1, 0xe+1",
        "x: int\nx.y: int = 1\nt += 1, 2",
        "match = match + 1",
        "def f(a, b=1, *c: int, d, e=2): return f(*a, d=1, *b)",
        "if __name__ == '__main__':\n    del x\nelif y:\n    z = 1\nelse:\n    z = 2",
        "if __name__ == '__main__' or x: y = 1",
    ],
)
def test_corners_of_the_grammar(text):
    assert ours(text) == pythons(text)


REFUSED = (
    "a + not b; -not a; a < not b; 007; 1_; 1__0; 0x; 0b2; 1.2.3; 1e; 1e+; 1_.0; 1a; '\\x1'; '\\U00110000'; 1 = a; "
    "f() = 1; True = 1; a.None; f(None=1); a, b += 1; a, b: int = c; a: int += 1; for f() in a: pass; "
    "with a as 1: pass; [a for 1 in b]; f(a=1, b); f(a=1, a=2); f(a for a in b, c); f(c, a for a in b); "
    "[a for a in b, c]; (c, a for a in b); def f(a=1, b): pass; def f(a, a): pass; def f(*a, *b): pass; "
    "def f(*a=1): pass; @a = 1\ndef f(): pass; @pass\ndef f(): pass"
)


@pytest.mark.parametrize("text", REFUSED.split("; "))
def test_what_python_refuses(text):
    with pytest.raises(SyntaxError):
        compile(text, "<text>", "exec")
    with pytest.raises(CompileError, match=r"<text>:1:\d+: "):
        ours(text)


BINARY = "or,and,==,!=,<,<=,>,>=,is,is not,in,not in,|,^,&,<<,>>,+,-,*,/,//,%,**"
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "1", "2.5", "None", "a.b"]),
    lambda inner: st.one_of(
        st.builds("{} {} {} {} {}".format, inner, sign := st.sampled_from(BINARY.split(",")), inner, sign, inner),
        st.builds("{} {}".format, st.sampled_from(["-", "+", "~", "not"]), inner),
        st.builds("{} if {} else {}".format, inner, inner, inner),
        st.builds(str.format, st.sampled_from(["({})", "a[{}]", "a[{}:{}]", "({}, {})"]), inner, inner),
    ),
    max_leaves=12,
)


@settings(max_examples=500)
@given(EXPRESSIONS)
def test_precedence(text):
    try:
        expected = pythons(text)
    except SyntaxError:
        with pytest.raises(CompileError):
            ours(text)
    else:
        assert ours(text) == expected


def test_every_letter_is_one_that_python_takes_as_it_is():
    letters = []
    for letter in map(chr, [*range(0x80, 0xD800), *range(0xE000, 0x10000), 0x1D465, 0x20000, 0x2A6D6]):
        with contextlib.suppress(CompileError):
            letters += ours(f"a{letter}")[2][1][1:]
    assert len(letters) > 40_000
    for name in (f"{first}{letter}" for first in "aαかᄀ가" for letter in letters):
        assert name.isidentifier() and unicodedata.is_normalized("NFKC", name), ascii(name)


def test_chains_within_chains_do_not_grow_without_bound():
    with pytest.raises(CompileError, match="too long for the middle of a chain"):
        ours("a < (" * 40 + "b" + ") < c" * 40)
