import dataclasses
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipe import pretty
from shardpipe.pretty import Doc, hcat, text, vcat

fixed = settings(derandomize=True, deadline=None, max_examples=60)
docs = st.just(Doc()) | st.text("ab \n", max_size=8).map(text)


def test_attaching_aligns_under_the_end_of_the_last_line():
    assert str(text("first\nf(") >> "a,\nb" >> ")") == "first\nf(a,\n  b)"


def test_strings_work_on_either_side():
    assert str("a" + text("b") + "c") == "a\nb\nc"
    assert str("a" >> text("b\nc") >> "d") == "ab\n cd"


def test_a_blank_line_prints_no_indentation_but_keeps_it():
    assert str(text("a\n\nb").indent(2)) == "  a\n\n  b"
    assert str(text("").indent(2) >> "a") == "  a"


def test_no_lines_differ_from_one_empty_line():
    assert str(vcat([]) + "a") == str(hcat([]) + "a") == "a"
    assert str(text("") + "a") == "\na"


@fixed
@given(docs, docs, docs)
def test_stacking_and_attaching_are_monoids(a, b, c):
    assert (a + b) + c == a + (b + c) == vcat(iter([a, b, c]))
    assert (a >> b) >> c == a >> (b >> c) == hcat(iter([a, b, c]))
    assert a + Doc() == Doc() + a == a >> Doc() == Doc() >> a == a


@fixed
@given(docs, docs, st.integers(0, 4), st.integers(0, 4))
def test_indenting_distributes(a, b, m, n):
    assert (a + b).indent(n) == a.indent(n) + b.indent(n)
    assert a.indent(m).indent(n) == a.indent(m + n)


def test_a_doc_is_a_value():
    doc = text("a\nb")
    assert {doc, pickle.loads(pickle.dumps(doc)), text("a") + "b"} == {doc}
    with pytest.raises(dataclasses.FrozenInstanceError):
        doc.lines = ()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: text("a").indent(-1), ValueError, "got -1"),
        (lambda: Doc(("a\nb",)), ValueError, "single lines"),
        (lambda: vcat([3]), TypeError, "got 3"),
        (lambda: hcat("abc"), TypeError, "the string 'abc'"),
        (lambda: text("a") + 3, TypeError, "unsupported operand"),
        (lambda: 3 >> text("a"), TypeError, "unsupported operand"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_module_does_not_import_torch():
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); print('torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, pretty.__file__]).strip() == b"False"
    )
