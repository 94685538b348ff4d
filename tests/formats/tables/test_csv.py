"""CSV and TSV."""

import csv
import gzip
import io
import itertools

import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardpipe as sp
from shardpipe.formats.tables.csv import records as source
from webserver import serving


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("csv"), itertools.count()

    def read(text, suffix=".csv", **options):
        path = folder / f"{next(numbers)}-a{suffix}"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return sp.read_csv(path, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_BLOCK_BYTES", 16)
        yield read


CLEAN = 'a,code\n1,00123\n2,"x,""y"""\n'


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN, {}),
        ('\ufeff"a"' + CLEAN[1:], {}),
        (CLEAN.replace("\n", "\r\n").strip(), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n"), {}),
        (CLEAN + ",\r\n" * 20 + ",", {}),
        ('a;code\n1;00123\n2;x,"y"\n', {"delimiter": ";"}),
        *((f'a{d}code\n1{d}00123\n2{d}x,"y"\n', {}) for d in ";\t|"),
        ('"a";"code"\r\n1;"00123"\r\n2;"x,""y"""', {}),
        ('sep=:\r\na:code\n1:00123\n2:x,"y"\n', {}),
        ('1;00123\n2;x,"y"\n', {"names": ["a", "code"]}),
        (CLEAN, {"suffix": ".tsv"}),
        ('a, "code"\n1,  00123\n2, "x,""y"""\n, \n', {}),
        ('1, 00123\n2, "x,""y"""\n', {"names": ["a", "code"], "skip_spaces": True}),
        (CLEAN.replace("\n", ",,\r\n"), {}),
        (CLEAN.replace("\n", ",\n", 1), {}),
        ("a,code\n" + CLEAN[7:].replace("\n", ",\n"), {}),
        ('a,,code\n1,,00123\n2,,"x,""y"""\n', {}),
        (" \n" + CLEAN.replace("\n", "\n  \n\t\n"), {}),
        ('a,code\n1,00123\n2,"x,\\"y\\""\n', {"escape": "\\"}),
        ('a\tcode\n1\t00123\n2\tx,"y"\n', {"suffix": ".tsv"}),
        ('"Title\n' + CLEAN, {"skip": 1}),
        (CLEAN[7:], {"names": ["a", "code"]}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"suffix": ".csv.gz"}),
    ],
)
def test_ordinary_files(read, text, options):
    assert list(read(text, **options)) == [{"a": 1, "code": "00123"}, {"a": 2, "code": 'x,"y"'}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a;b\n1,5;2\n", r"has '1,5' in column 'a'; pass decimal="),
        ("a;b\n1.234,5;2\n", r"has '1.234,5' in column 'a'; pass decimal="),
        ("a;b\n1;2;3\n4\n", r"line 1 .* delimiter=';'"),
        ('"a,b"\n"1,x"\n"2,""y,z"""\n""\n', r"line 1 .* each whole line is in quotes"),
        ('a,b\n1,"say \\"hi\\" now"\n', r"line 2 .* escape="),
        ("a,b,\n1,x,\n2,y,z\n", "line 1 is no header.* field 3, which holds 'z'"),
        ("a,a\n1,x\n", "line 1 is no header, having equal names"),
        ("Title\n\n" + CLEAN, r"line 3: .* skip="),
        ("Title,\n" + CLEAN, r"line 1 is no header.* skip="),
        ("1,2.5\n3,4\n", r"line 1 is no header.* names="),
        (CLEAN + '3,"two\nlines"\n\n4', "line 7: 'Expected 2 columns"),
        (CLEAN + '3,"cut\n4,x\n', "line 4 has a quoted field"),
        (CLEAN + '3,"so" she said\n', r"line 4 .* quote=None"),
        (CLEAN.encode() + b"3,\xe9\n", r"line 4 .* encoding="),
        ("", "is empty"),
    ],
)
def test_ambiguous_and_damaged_files(read, text, cause):
    with pytest.raises(ValueError, match=rf"a\.csv,? {cause}"):
        read(text)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("9007199254740993", [1, None, 2**53 + 1]),
        ("-.5e1", [1.0, None, -5.0]),
        ("NaN", [1.0, None, float("nan")]),
        ("-Infinity", [1.0, None, -float("inf")]),
        (" 2", [1, None, 2]),
        ("NA", [1, None, None]),
        *(
            (text, ["1", "", text])
            for text in ("007", "+1", "TRUE", "1e999", str(2**63), "1_0", "2020-01")
        ),
    ],
)
def test_the_last_value_of_the_last_file_decides_the_type(tmp_path, caplog, last, expected):
    (tmp_path / "1.csv").write_text("a,b\n1,x\n,x\n")
    (tmp_path / "2.csv").write_text(f"b,a\nx,{last}\n")
    assert repr([row["a"] for row in sp.read_csv(tmp_path)]) == repr(expected)
    assert (f"2.csv has {last!r}" in caplog.text) == isinstance(expected[0], str)


def test_last_lines_of_delimiters_are_told_and_a_quoted_field_makes_them_rows(read, caplog):
    rows = [{"a": 1, "b": "x"}, *[{"a": None, "b": ""}] * 2]
    assert list(read('a,b\n1,x\n,\n"",\n\n')) == rows and not caplog.text
    assert list(read("a,b\n1,x\n,\r\n\n,")) == rows[:1]
    assert "2 lines of delimiters alone" in caplog.text and "a.csv" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_last_rows_of_nulls_that_were_written_read_back(tmp_path, suffix):
    rows = [{"a": 1, "b": 0.5}, *[{"a": None, "b": None}] * 2]
    assert list(sp.read(sp.from_sequence(rows).write(tmp_path / f"a.{suffix}"))) == rows


def test_a_long_integer_is_never_rounded(read):
    assert [row["a"] for row in read("a\n9007199254740993\n0.5\n")] == ["9007199254740993", "0.5"]


def test_stated_types(read):
    text = "a,b,c\n007,NA,1\n8,0.5,2\n"
    pipe = read(text, types={"a": torch.int8, "b": "float32", "c": str})
    (batch,) = pipe.batch(2).collate(fill_null=0)
    assert (batch["a"].dtype, batch["a"].tolist(), batch["c"]) == (torch.int8, [7, 8], ["1", "2"])
    assert (batch["b"].dtype, batch["b"].tolist()) == (torch.float32, [0, 0.5])
    with pytest.raises(ValueError, match=r"line 3, column 'b'.*0\.5"):
        list(read(text, types={"b": int}))
    with pytest.raises(ValueError, match=r"read_csv\(types\).*float16"):
        read(text, types={"b": "float16"})
    for options in {"types": {"d": int}}, {"types": {"a": list}}, {"names": "a"}, {"quote": ""}:
        with pytest.raises(ValueError, match=r"no column 'd'|read_csv\((types|names|quote)\)"):
            read(text, **options)


def test_no_quoting(read):
    assert list(read('a\n"so" she said\n', quote=None)) == [{"a": '"so" she said'}]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.text('a,"\r\n é\ufeff', max_size=12)] * 2), max_size=12))
def test_blocks_end_between_records(read, rows):
    text, rows = io.StringIO(), [*rows, ("", "a")]
    csv.writer(text).writerows([("x", "y"), *rows])
    assert [(row["x"], row["y"]) for row in read(text.getvalue())] == rows


def test_remote(tmp_path, read):
    (tmp_path / "a.csv").write_text("id\n" + "\n".join(map(str, range(40))))
    with serving(tmp_path) as server:
        rows = sp.read_csv(f"{server.url}/a.csv").shuffle()
        assert sorted(row["id"] for row in rows) == list(range(40))


@pytest.fixture
def whole(read, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 2**22)
    return read


@pytest.mark.parametrize(
    "text",
    [
        "great film,1\nawful,0\n",
        "0,great film\n1,awful\n",
        '"great film","1"\n"awful","0"\n',
        "NA,1.5,x\n2,NA,y\n3,4,z\n",
        "2024-01-05,rain\n2024-01-06,sun\n",
        "great,pos\nawful,neg\nfine,pos\n",
        "a,TRUE\nb,FALSE\n",
        "country,2019,2020\nPeru,1,2\n",
    ],
)
def test_a_first_row_like_data_is_a_header_only_if_said(whole, text):
    with pytest.raises(ValueError, match=r"line 1 .* looks like data.* names=.* header=True"):
        whole(text)
    names, *rows = csv.reader(io.StringIO(text))
    assert list(whole(text, header=True)[0]) == names
    assert len(whole(text, names=names, header=False)) == len(rows) + 1


@pytest.mark.parametrize(
    "text",
    [
        "id,2019\n1,2\n",
        "word,count\nword,2\n",
        "name,2019\nAda,high\n",
        ",0,1\n0,5,6\n",
        "name,0,1,2,3\nAda,5,6,7,8\n",
        '"name","2019"\n"Ada",5\n',
        "a,b\n",
    ],
)
def test_headers_that_need_no_saying(whole, text):
    assert len(whole(text)) == text.count("\n") - 1


@pytest.mark.parametrize(
    "options",
    [{"header": None}, {"header": 0}, {"header": False}, {"header": True, "names": ["a"]}],
)
def test_header_must_agree_with_names(read, options):
    with pytest.raises(ValueError, match=r"read_csv\(header\)"):
        read("a\n1\n", **options)


def test_stray_quotes_swallow_no_rows(read):
    text = 'id\ttext\n1\t"Fine, he said\n2\tplain\n\n3\tand left."\n4\tlast\n'
    with pytest.raises(ValueError, match=r"line 2 opens a quote that joins 3 lines.* quote=None"):
        read(text, ".tsv")
    assert [row["id"] for row in read(text, ".tsv", quote=None)] == [1, 2, 3, 4]
    assert [row["id"] for row in read(text, ".tsv", quote='"')] == [1, 4]
    with pytest.raises(ValueError, match=r"line 2: .* quote=None"):
        read('a\tb\tc\n1\t"x\ty"\n', ".tsv")


def test_stray_quotes_swallow_no_rows_of_one_column(read):
    text = 'text\n"Fine, he said\nplain\nand left."\n'
    with pytest.raises(ValueError, match=r"line 2 opens a quote that joins 3 lines"):
        read(text, ".tsv")
    assert len(read(text, ".tsv", quote=None)) == 3 and len(read(text, ".tsv", quote='"')) == 1


def test_a_tsv_that_pandas_quoted(read):
    frame = pd.DataFrame({"id": range(4), "text": ["a\nb", 'say "c"', "d\te\nf", '"\n\n"']})
    assert list(read(frame.to_csv(sep="\t", index=False), ".tsv")) == frame.to_dict("records")


_PARTS = [*"'\"=-@,;\t\r\n 7x\ufeff\0", "nan", "inf", "TRUE", "NA", "1/2"]
_TEXTS = st.lists(st.sampled_from(_PARTS), max_size=4).map("".join) | st.text(max_size=4)


@settings(max_examples=150, deadline=None)
@given(st.lists(_TEXTS, min_size=1, max_size=3, unique=True), st.data(), st.sampled_from(",\t"))
@example(["'tis", "''=x"], None, ",")
@example(["nan", "2024"], None, ",")
@example(["", "1"], None, ",")
@example(["a\tb\nc\td", ""], None, "\t")
def test_every_text_that_was_written_reads_back(tmp_path_factory, read, names, data, delimiter):
    drawn = st.lists(st.fixed_dictionaries(dict.fromkeys(names, _TEXTS)), min_size=1, max_size=3)
    rows = data.draw(drawn) if data else [{name: name for name in names}]
    path = tmp_path_factory.mktemp("written") / ("a.csv" if delimiter == "," else "a.tsv")
    # One name with a delimiter in it may look like a whole line in quotes.
    options = {"quote": '"'} if len(names) == 1 and {*names[0]} & {*",;\t|"} else {}
    assert list(sp.read(sp.from_sequence(rows).write(path), **options)) == rows


def test_only_the_apostrophes_of_the_writer_go(read):
    cells = ["'=a", '"\'=b"', '"\'tis"', '"c,""\'=d"""', "e\"'=f", "\"''7\""]
    text = '"\'-t"\n' + "\n".join(cells)
    texts = ["'=a", "=b", "'tis", 'c,"\'=d"', "e\"'=f", "'7"]
    assert list(read(text)) == [{"-t": each} for each in texts]
    assert read(text, unescape=False)[1] == {"'-t": "'=b"}


def test_quoted_nan_is_a_number_among_numbers(read):
    rows = read('a,b,c\n"nan",nan,"nan"\n"1.5",nan,"inf"\n')
    assert repr(rows[0]) == "{'a': nan, 'b': nan, 'c': 'nan'}"


def test_na_is_null_only_among_numbers_and_truth_values(read):
    rows = list(read('x,ok,land,none,said\n1.5,TRUE,NA,NA,1\nNA,NA,DE,NA,"NA"\n2,false,,NA,2\n'))
    assert {name: [row[name] for row in rows] for name in rows[0]} == {
        "x": [1.5, None, 2.0],
        "ok": [True, None, False],
        "land": ["NA", "DE", ""],
        "none": ["NA"] * 3,
        "said": ["1", "NA", "2"],
    }
    assert rows[0]["ok"] is True and read("ok\nTRUE\n", types={"ok": str})[0] == {"ok": "TRUE"}


def test_a_decimal_comma_is_read_as_said(read):
    text = "a;b\n1,5;1.000\n-2;3\n"
    assert list(read(text, decimal=",")) == [{"a": 1.5, "b": "1.000"}, {"a": -2.0, "b": "3"}]
    for options in {"decimal": "."}, {"delimiter": ";"}, {"types": {"a": str}}:
        assert read(text, **options)[0] == {"a": "1,5", "b": 1.0}


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        ("a;b,c\nx;y,z\nu;v,w\n", {"delimiter": ","}, {"a;b": "x;y", "c": "z"}),
        ('"a;b",c\nx;y,z\n', {}, {"a;b": "x;y", "c": "z"}),
        ("a,b\nx;y,z\n", {}, {"a": "x;y", "b": "z"}),
        ("x,y|z|w\n", {"names": ["a", "b"]}, {"a": "x", "b": "y|z|w"}),
        ("a\tb,c\nx\ty,z\n", {"suffix": ".tsv"}, {"a": "x", "b,c": "y,z"}),
        ("a;b, c\nx;y\nu;v\n", {}, {"a": "x", "b, c": "y"}),
        ("text\n" + "x;y\n" * 30, {}, {"text": "x;y"}),
        ("a,b\nx, y\n", {}, {"a": "x", "b": " y"}),
        ("a, b\nx, y\n", {"skip_spaces": False}, {"a": "x", " b": " y"}),
        ("x, y\n", {"names": ["a", "b"]}, {"a": "x", "b": " y"}),
        ("x;y\n", {"names": ["a"]}, {"a": "x;y"}),
        ('"a,b"\n"x"\n', {}, {"a,b": "x"}),
        ('"a,b"\n"x,y"\n', {"quote": '"'}, {"a,b": "x,y"}),
        ('a, b\n"x, y", "z,\n w"\n', {}, {"a": "x, y", "b": "z,\n w"}),
    ],
)
def test_what_only_looks_like_another_dialect(read, text, options, first):
    assert read(text, **options)[0] == first


@pytest.mark.parametrize("delimiter", ";\t|")
@pytest.mark.parametrize("end", ["\n", ";\r\n"])
@pytest.mark.parametrize("names", [None, ["item", "price, EUR"]])
def test_commas_on_every_line_do_not_hide_another_delimiter(read, delimiter, end, names):
    text = "tea;1,5\njam;2,5\n"
    if not names:
        text = "item;price, EUR\n" + text.replace("\n", end)
    text = text.replace(";", delimiter)
    with pytest.raises(ValueError, match=r"a\.csv can be split at ',' or at .* delimiter="):
        read(text, names=names)
    rows = read(text, names=names, delimiter=delimiter, decimal=",")
    assert list(rows) == [{"item": "tea", "price, EUR": 1.5}, {"item": "jam", "price, EUR": 2.5}]


def test_each_file_has_its_own_dialect(tmp_path):
    for number, text in enumerate(["a,b\n0,x\n", "b;a;\nx;1;\n", "a, b\n2, x\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
    assert list(sp.read(tmp_path)) == [{"a": a, "b": "x"} for a in range(3)]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(*[st.text('a,"\\\n', min_size=1, max_size=6)] * 2), max_size=6))
def test_sparks_escapes(read, rows):
    def spell(cell):
        escaped = cell.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if {*cell} & {*',"\n'} else cell

    text = "x,y\n" + "".join(f"{spell(x)},{spell(y)}\n" for x, y in rows)
    assert [(row["x"], row["y"]) for row in read(text, escape="\\")] == rows
