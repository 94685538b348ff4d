"""read_json."""

import gzip
import itertools
import json
import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
from shardpipe.formats.records import json_items, json_rows
from webserver import serving

ROWS = [{"q": 'a\\", [{', "n": [1, {"k": 2}]}, {"q": "é\n", "n": []}, {"q": "", "n": None}]


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("json"), itertools.count()

    def save(text, suffix=".json"):
        path = folder / f"{next(numbers)}-a{suffix}"
        path.write_bytes(gzip.compress(text.encode()) if ".gz" in suffix else text.encode())
        return path

    return save


@pytest.mark.parametrize("suffix", [".json", ".json.gz"])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        (json.dumps(ROWS), {}),
        (json.dumps(ROWS, separators=(",", ":"), ensure_ascii=False), {}),
        ("\ufeff\n" + json.dumps(ROWS, indent="\t").replace("\n", "\r\n") + "\r\n", {}),
        (json.dumps(ROWS, indent=1).replace("\n", "\r"), {}),
        ("[" + "".join(f"{json.dumps(row)},\n" for row in ROWS) + "]", {}),
        ("\n".join(map(json.dumps, ROWS)), {}),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), {}),
        (json.dumps({"m": {"data": [0]}, "data": ROWS, "z": [1]}, indent=2), {"field": "data"}),
        (json.dumps({"v": "a:", "é": {"b": 1, "c": ROWS}}), {"field": ["é", "c"]}),
        (pd.DataFrame(ROWS).to_json(orient="table", index=False), {"field": "data"}),
    ],
)
def test_usual_shapes(save, text, options, suffix):
    pipe = sp.read(path := save(text, suffix), **options)
    assert len(pipe) == 3 and list(pipe) == ROWS
    assert list(sp.read_json(path, columns=["n"], **options)) == [{"n": r["n"]} for r in ROWS]
    with pytest.raises(ValueError, match=r"no column 'x'; it has \['q', 'n'\]"):
        sp.read_json(path, columns=["x"], **options)


_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a\\"[]{},:é\n', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('\\"]:', max_size=3), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=80, deadline=None)
@given(st.lists(_VALUES, max_size=5), _VALUES, st.sampled_from([None, 1]), st.integers(1, 20))
def test_items_are_found_across_the_chunks_of_a_scan(save, rows, other, indent, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_items, "_CHUNK_BYTES", chunk)
        assert list(sp.read_json(save(json.dumps(rows, indent=indent)))) == rows
        text = json.dumps({"a": other, "rows": rows, "z": other}, indent=indent)
        assert list(sp.read_json(save(text), "rows")) == rows


def test_values_stay_as_python_wrote_them(save):
    rows = [{"n": math.nan}, {"n": 2**64}, -math.inf, "\ud800"]
    assert repr(list(sp.read(save(json.dumps(rows))))) == repr(rows)


def test_a_row_under_each_key(save):
    path = save(json.dumps({"u1": {"wav": "a"}, "u,2": {"wav": "b"}, "u3": 5}, indent=1))
    rows = [{"__key__": "u1", "wav": "a"}, {"__key__": "u,2", "wav": "b"}]
    assert list(sp.read(path, orient="index")) == [*rows, {"__key__": "u3", "value": 5}]
    assert sp.read(path, orient="index", columns=["__key__"])[1] == {"__key__": "u,2"}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("length", [1, 2**17])
def test_one_object_in_each_file(tmp_path, indent, length):
    rows = [{"text": "x" * length, "box": [n, 1], "by": {"n": n}} for n in range(3)]
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.json").write_text(json.dumps(row, indent=indent))
    assert list(sp.read(tmp_path)) == rows


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("field", "rows"), [(["pages"], ROWS), (["data"], ["a", "b"]), (["result", "hits"], ROWS)]
)
def test_several_files_with_rows_under_a_key_are_refused(tmp_path, indent, field, rows):
    values = []
    for number, value in enumerate([[], rows, rows]):
        for key in reversed(field):
            value = {"v": 1, key: value}
        values.append(value)
        (tmp_path / f"{number}.json").write_text(json.dumps(value, indent=indent))
    with pytest.raises(ValueError, match=r'\.json is one JSON object.*field=.*"records" if each'):
        sp.read(tmp_path)
    with pytest.raises(ValueError, match="without index=False"):
        list(sp.read(tmp_path / "[12].json", index=False))
    assert list(sp.read(tmp_path, field=field)) == rows * 2
    assert list(sp.read(tmp_path, orient="records")) == values


def test_any_list_may_hold_the_rows_unless_there_are_other_rows(save):
    text = json.dumps(row := {"version": 1, "sentences": ["a", "b"]})
    with pytest.raises(ValueError, match=r"one JSON object with the keys.*field="):
        sp.read(save(text))
    assert list(sp.read(save(text), field="sentences")) == ["a", "b"]
    assert list(sp.read([save(text), save(text)])) == [row, row]


def test_a_file_of_one_line_is_a_row_beside_lines_but_not_beside_arrays(save):
    row = {"messages": ROWS}
    line = json.dumps(row) + "\n"
    for index in None, False:
        assert list(sp.read([save(line * 2), save(line)], index=index)) == [row] * 3
    with pytest.raises(ValueError, match="field="):
        sp.read([save(json.dumps(ROWS)), save(line)])


def test_long_lines_of_arrays_are_rows(save):
    rows = [[n] * 2**15 for n in range(3)]
    assert list(sp.read(save("\n".join(map(json.dumps, rows))))) == rows
    assert list(sp.read(save("[1, 2]", ".jsonl"))) == [[1, 2]]


@pytest.mark.parametrize(
    "value", [{"v": 1, "data": ROWS}, {"a": {"0": 1}, "b": {"0": 2}}, {"a": [1, 2], "b": [3, 4]}]
)
def test_one_object_that_may_hold_the_rows_is_refused(save, value, monkeypatch):
    path = save(json.dumps(value))
    with pytest.raises(ValueError, match=r"a\.json is one JSON object with the keys.*field="):
        sp.read(path)
    assert list(sp.read(path, orient="records")) == list(sp.read_jsonl(path)) == [value]
    monkeypatch.setattr(json_rows, "_PARSED_BYTES", 4)
    with pytest.raises(ValueError, match=r"one JSON object of 0 MB.*field="):
        sp.read(path)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (json.dumps(ROWS)[:-1], {}, "is cut short"),
        (json.dumps(ROWS, indent=1)[:20], {}, "is cut short"),
        ("[1, 2]]", {}, "do not pair up, by byte 6"),
        ("[1, 2] and more", {}, "do not pair up"),
        ("[1, 2}", {}, "wrong bracket at byte 5"),
        ('{"a": [], "b": 1}', {"field": "c"}, r"no field 'c'; it has \['a', 'b'\]"),
        ('{"a": [], "b": 1}', {"field": "b"}, "is no array or object"),
        ('{"a": {"b": []}}', {"field": "a"}, 'an object where the rows should be. orient="index"'),
        ("[1]", {"orient": "index"}, "an array where the rows should be"),
        ('{"a": []}\n{"a": []}', {"field": "a"}, "holds several JSON values"),
        ("{a: []}", {"field": "a"}, "bad key"),
    ],
)
def test_damage_and_wrong_options_are_refused_at_once(save, text, options, cause):
    with pytest.raises(ValueError, match=rf"a\.json.*{cause}"):
        sp.read_json(save(text), **options)


@pytest.mark.parametrize("bad", ["{'a': 1}", "", "1 2"])
def test_a_bad_item_is_an_error_at_its_row(save, bad):
    pipe, rows = sp.read(save(f"[0,1,{bad},3]")), []
    with pytest.raises(ValueError, match=r"(?s)bad JSON.*a\.json, row 2"):
        rows.extend(pipe)
    assert rows == [0, 1] and list(pipe.skip_errors(1)) == [0, 1, 3]


def test_a_description_beside_arrays_is_no_row(tmp_path):
    (tmp_path / "a.json").write_text("[1, 2]")
    (tmp_path / "b.json").write_text("[3]")
    (tmp_path / "dataset_info.json").write_text('{"rows": 3}')
    assert list(sp.read(tmp_path)) == [1, 2, 3]
    (tmp_path / "report.json").write_text('{"rows": 3}')
    with pytest.raises(ValueError, match=r"report\.json is one JSON value"):
        sp.read(tmp_path)


def test_an_array_is_scanned_once_shuffles_fully_and_resumes(save, monkeypatch):
    path = save(json.dumps(list(range(11))))
    order = list(sp.arange(11).shuffle())
    assert list(sp.read(path).shuffle()) == order
    monkeypatch.setattr(json_rows, "Outline", None)
    assert list(DataLoader(sp.read(path).shuffle(), batch_size=None, num_workers=2)) == order
    assert_resumes(lambda: sp.read(path).shuffle().batch(3))


def test_a_state_fits_json_lines_by_either_reader_and_one_field_only(save):
    lines, fields = save("1\n2\n"), save('{"a": [1, 2], "b": [3, 4]}')
    sp.read_json(lines).load_state_dict(sp.read_jsonl(lines).state_dict())
    with pytest.raises(ValueError, match=r"field \['a'\]"):
        sp.read_json(fields, "b").load_state_dict(sp.read_json(fields, "a").state_dict())


def test_remote(save):
    path = save(json.dumps({"data": ROWS}, indent=2))
    with serving(path.parent) as server:
        assert list(sp.read(f"{server.url}/{path.name}", field="data")) == ROWS
