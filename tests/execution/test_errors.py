import traceback

import numpy as np
import pytest

import shardpipe as sp


class Custom(Exception):
    def __init__(self, code, text):
        super().__init__(code, text)


def until_error(pipe, kind):
    outputs = []
    with pytest.raises(kind) as caught:
        outputs.extend(pipe)
    return outputs, "".join(traceback.format_exception_only(caught.value))


def failing(error, at=25):
    def check(x):
        if x == at:
            raise error
        return x

    return check


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize(
    "stage",
    [
        lambda pipe, check: pipe.map(check),
        lambda pipe, check: pipe.map(check, seed=0),
        lambda pipe, check: pipe.map(lambda x: {"x": x}).map(check, "x").map(lambda row: row["x"]),
        lambda pipe, check: pipe.random_map(lambda x, _: check(x)),
        lambda pipe, check: pipe.filter(lambda x: check(x) >= 0),
        lambda pipe, check: pipe.flatmap(lambda x: [check(x)]),
        lambda pipe, check: pipe.flatmap(lambda x: (check(y) for y in [x])),
        lambda pipe, check: pipe.transform(lambda rows: (check(x) for x in rows)),
    ],
)
def test_outputs_before_a_bad_row_arrive(source, threads, stage):
    pipe = stage(source(range(100)), failing(Custom(7, "bad"))).prefetch(threads=threads)
    outputs, message = until_error(pipe.batch(4), Custom)
    assert outputs == [list(range(i, i + 4)) for i in range(0, 24, 4)]
    assert f"{__file__}:" in message and message.rstrip().endswith(" 25")


def test_the_message_names_the_stage_the_file_and_the_row(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(20))
    np.save(tmp_path / "b.npy", np.arange(20, 40))
    pipe = sp.read_npy(tmp_path).shuffle().filter(bool).map(failing(ValueError("too odd")))
    with pytest.raises(ValueError) as caught:
        list(pipe)
    line = caught.tb.tb_lineno - 2
    place = f"in map(check) at {__file__}:{line}, on {tmp_path / 'b.npy'}, row 5"
    assert str(caught.value) == f"too odd\n  {place}"


def test_the_first_bad_row_of_several_inputs_is_the_one_reported():
    left, right = (sp.arange(99).map(failing(KeyError(at), at)) for at in (30, 20))
    for pipe in left.zip(right), right.zip(left):
        outputs, message = until_error(pipe, KeyError)
        assert len(outputs) == 20 and "row 20" in message


def test_stop_iteration_does_not_end_the_epoch():
    outputs, message = until_error(sp.arange(99).map(failing(StopIteration())), RuntimeError)
    assert len(outputs) == 25 and "StopIteration" in message


def test_the_state_after_an_error_is_at_the_bad_row():
    pipe, fixed = sp.arange(30).map(failing(OSError())), sp.arange(30)
    until_error(pipe, OSError)
    fixed.load_state_dict(pipe.state_dict())
    assert list(fixed) == [25, 26, 27, 28, 29]
