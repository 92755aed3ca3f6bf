"""From parameters to trials and their commands."""

import subprocess

import pytest

from spin.errors import UsageError
from spin.jobs.sweeps.space import factors_of, planned
from spin_agent.shared.trial_commands import filled_command


def trials(params=None, rows=None, count=None, seed=None, warnings=None, command=("x",)):
    warn = [].append if warnings is None else warnings.append
    return [one.params for one in planned(factors_of(command, params, rows, count, seed, warn), command, {}, [].append)]


def values(text, **options):
    return [one["x"] for one in trials({"x": text}, **options)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4,3e-4,0.10,007", ["1e-4", "3e-4", "0.10", "007"]),
        ("1..3,7", ["1", "2", "3", "7"]),
        ("-1..1", ["-1", "0", "1"]),
        ("08..10", ["08", "09", "10"]),
        ("0..0.3:0.1", ["0.0", "0.1", "0.2", "0.3"]),
        ("[1,2],(3,4),a\\,b", ["[1,2]", "(3,4)", "a,b"]),
        ("../a,b..c, d ,,:),C:\\x", ["../a", "b..c", " d ", "", ":)", "C:\\x"]),
    ],
)
def test_values_stay_as_they_were_written(text, expected):
    assert values(text) == expected


def test_a_grid_is_every_row_with_every_combination():
    found = trials({"b": [0.5, None], "c": range(2)}, rows=[{"a": "x,y"}, {"a": 1}])
    assert [" ".join(one.values()) for one in found[:5]] == [
        "x,y 0.5 0",
        "x,y 0.5 1",
        "x,y None 0",
        "x,y None 1",
        "1 0.5 0",
    ]
    assert len(found) == 8


def test_a_draw_follows_its_seed_and_its_ranges():
    drawn = [float(value) for value in values("1e-6..1e-2:log", count=400, seed=1)]
    assert values("0.0..1", count=9, seed=1) == values("0.0..1", count=9, seed=1) != values("0.0..1", count=9, seed=2)
    assert min(drawn) >= 1e-6 and max(drawn) <= 1e-2 and 160 < sum(value < 1e-4 for value in drawn) < 240
    assert set(values("2..4:log", count=99)) == {"2", "3", "4"}
    assert len(set(values("0.9990..0.9991", count=20))) == 20


def test_a_draw_from_lists_repeats_nothing_until_it_must():
    warnings = []
    assert len({tuple(one.values()) for one in trials({"a": "1..4", "b": "x,y"}, count=8)}) == 8
    assert sorted(values("a,b", count=4, warnings=warnings)) == list("aabb") and "repeat" in warnings[0]
    assert len(set(values("1..99999999999999999999999", count=5))) == 5


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"a": "1..1000", "b": "1..101"}, {}, "101,000 trials"),
        ({"a": "1..99999999999999999999999"}, {}, "can have 100,000"),
        ({"a": "0.1..1"}, {"count": 100_001}, "100,001 trials"),
        ({"a": "0.1..1"}, {}, "--trials N"),
        ({"a": "3..1"}, {}, "backwards"),
        ({"a": "0..1:log"}, {"count": 1}, "above 0"),
        ({"a": "0..1:lgo"}, {}, "neither `log` nor a step"),
        ({"a": "1"}, {"seed": 1}, "-p seed="),
        ({"a.b": "1", "A_B": "2"}, {}, "SPIN_PARAM_A_B"),
        ({"{a}": "1"}, {}, "cannot name"),
        ({}, {}, "needs parameters"),
    ],
)
def test_mistakes_are_named(params, options, message):
    with pytest.raises(UsageError, match=message):
        trials(params, **options)


def test_only_braces_that_name_a_parameter_are_filled_and_only_once():
    command = ["{a}{b}", '{"k": {a}}', "{c} {} ${a}"]
    assert filled_command(command, {"a": "{b}", "b": "\\1"}) == ["{b}\\1", '{"k": {b}}', "{c} {} ${a}"]


@pytest.mark.parametrize("value", ["plain", "", "two  words", "$(echo x); `echo y` *", 'it\'s "so" \\'])
def test_in_shell_text_a_value_is_still_only_a_value(value):
    script = """printf '<%s>' {x} "{x}" '{x}' "it's {x}" \\"{x}"""
    output = subprocess.check_output(filled_command(["sh", "-c", script], {"x": value}), env={"SPIN_PARAM_X": value})
    assert output.decode() == f"<{value}>" * 3 + f"<it's {value}><\"{value}>"


@pytest.mark.parametrize(
    ("command", "is_text"),
    [
        ("env A=1 bash -ceo pipefail {x}", True),
        ("bash -c -o pipefail {x}", True),
        ("flock f -c {x}", True),
        ("bash run.sh -c {x}", False),
        ("sh -c true {x}", False),
        ("python t.py --mode script -batchsize {x}", False),
    ],
)
def test_only_a_shells_own_text_is_taken_for_shell_text(command, is_text):
    assert filled_command(command.split(), {"x": "a; b"})[-1] == ('"${SPIN_PARAM_X}"' if is_text else "a; b")


@pytest.mark.parametrize("script", ['echo "$(f {x})"', "cat <<E\n{x}\nE", "# don't\nf {x}"])
def test_where_its_quotes_cannot_be_told_only_a_plain_value_is_accepted(script):
    assert trials({"x": "1e-3"}, command=["sh", "-c", script])
    with pytest.raises(UsageError, match="SPIN_PARAM_X"):
        trials({"x": "a b"}, command=["sh", "-c", script])


def test_an_unused_parameter_is_a_warning():
    warnings = []
    factors = factors_of(["x"], dict.fromkeys("abcd", "1"), None, None, None, warnings.append)
    planned(factors, ["sh", "-c", "x {a} $SPIN_PARAM_B"], {"C": "{c}"}, warnings.append)
    assert warnings == ["the command has no {d}; trials get it only as $SPIN_PARAM_D"]


@pytest.mark.parametrize(
    "data",
    [
        b'lr,tag\n1e-3,"a, b"\n0.10,007\n',
        b'\xef\xbb\xbflr,tag\r\n1e-3,"a, b"\r\n\r\n0.10,007\r\n,\r\n',
        b"lr;tag;;\n1e-3;a, b;;\n0.10;007;;",
        b"sep=;\nlr;tag\n1e-3;a, b\n0.10;007\n",
        "lr\ttag\r\n1e-3\ta, b\r\n0.10\t007\r\n".encode("utf-16"),
        b'lr , tag\n1e-3 , "a, b"\n0.10 , 007\n',
        b'Runs for Tuesday,\n\n# lr, then tag\nlr,tag\n1e-3,"a, b"\n0.10,007\n',
        b',lr,tag\n0,1e-3,"a, b"\n1,0.10,007\n',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    assert trials(rows=tmp_path / "t.csv") == [{"lr": "1e-3", "tag": "a, b"}, {"lr": "0.10", "tag": "007"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"lr,seed\n", "only one"),
        (b"0.1,1\n0.2,2\n", ":1: this line should name"),
        (b"lr,seed\n0.1,1\n0.2\n0.3,1\n", ":3: it has 1 of 2"),
        (b"lr,seed\n0.1,1\n0,2,1\n", ":3: '1' is in a column that has no name"),
        (b'lr,seed\n"0.1,1\n0.2,2\n', "quotes"),
        (b"lr,lr\n1,2\n", "two parameters"),
    ],
)
def test_a_table_that_is_unclear_is_refused(tmp_path, data, message):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        trials(rows=tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\nhello, world\n64,64\n", ["hello, world", "64,64"]),
        ("My runs\nx\n0.1\n", ["0.1"]),
        ("Runs, March\nx,opt\nbert,adam\n", ["bert"]),
        ("#,x\n1,a\n", ["a"]),
    ],
)
def test_the_commands_placeholders_settle_an_unclear_table(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    assert [one["x"] for one in trials(rows=tmp_path / "t.csv", command=["f", "{x}"])] == expected


def test_a_decimal_comma_is_kept_and_pointed_out(tmp_path):
    warnings = []
    (tmp_path / "t.csv").write_text("lr;seed\n0,001;1\n")
    assert trials(rows=tmp_path / "t.csv", warnings=warnings) == [{"lr": "0,001", "seed": "1"}]
    assert ":2: lr has a comma" in warnings[0]
