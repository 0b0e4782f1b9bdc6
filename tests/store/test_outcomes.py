import csv
import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhrl.errors import InputError
from mhrl.report.spreadsheet import guarded
from mhrl.store.outcomes import read_outcomes

CLEAN = "task,harness,arm,seed,attempt,reward\n007,aider,a,17,0,1\n007,aider,a,17,1,0\nNA,react,b,,0,\n"
ROWS = [
    {"task": "007", "harness": "aider", "arm": "a", "seed": 17, "attempt": 0, "reward": 1.0},
    {"task": "007", "harness": "aider", "arm": "a", "seed": 17, "attempt": 1, "reward": 0.0},
    {"task": "NA", "harness": "react", "arm": "b", "seed": None, "attempt": 0, "reward": None},
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="outcomes.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_outcomes(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(";1\n", ";1,0\n"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("task,harness", "Task,HARNESS").replace("aider,a,17,1", "Aider,A,17,1"),
        CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",False\n").replace(",\n", ",NA\n"),
        CLEAN.replace("aider,a,17,1", "\uff41ider,a,17,1"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("17", "17.0"),
        "Reward, by task; final\n\n" + CLEAN,
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text).to_dicts() == ROWS


def test_all_three_formats_give_the_same_table(read, tmp_path):
    pl.DataFrame(ROWS).with_columns(pl.col("reward").cast(pl.Boolean)).write_parquet(tmp_path / "[1].parquet")
    expected = read(CLEAN)
    assert expected.dtypes == [pl.String] * 3 + [pl.Int64] * 2 + [pl.Float64]
    assert read("\n\n".join(map(json.dumps, ROWS)), "o.jsonl").equals(expected)
    assert read_outcomes(tmp_path / "[1].parquet").equals(expected)


def test_verdicts_become_rewards_and_an_infrastructure_error_is_no_zero(read):
    table = read(
        "task,harness,verdict,reward,ending\nt,h,Resolved,,finished\nt,h,unresolved,0,Step limit\n"
        "t,h,No-Patch,,\nt,h,infra_error,0,\nt,h,,,\n"
    )
    assert table["reward"].to_list() == [1, 0, 0, None, None]
    assert table["verdict"].to_list() == ["resolved", "unresolved", "no_patch", "infra_error", None]
    assert table["ending"][1] == "step_limit"
    assert "arm" not in table.columns


def test_other_columns_pass_through_with_numbers_as_numbers(read):
    patch = "x" * 200_000
    row = read(f"task,harness,reward,Calls,cost,patch,has_patch\n1,h,1,9,0.5,{patch},TRUE\n").row(
        0, named=True
    )
    assert [row[name] for name in ("task", "Calls", "cost", "patch", "has_patch")] == [
        "1",
        9,
        0.5,
        patch,
        True,
    ]


def test_a_partial_reward_is_read_only_on_request(read):
    text = "task,harness,reward\nt,h,0.35\n"
    assert read(text, partial_credit=True)["reward"].to_list() == [0.35]
    with pytest.raises(InputError, match=r"row 2: reward '0\.35' is not 0 or 1"):
        read(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("o.csv", "Title\n" + CLEAN + "\nt,h,a,1,0,maybe\n", "row 7: reward 'maybe'"),
        ("o.csv", CLEAN + "NA,react,b,,0,1\n", "row 5: a duplicate of row 4 .*task 'NA'"),
        ("o.csv", CLEAN + "t,h,a,1,1.5,1\n", "row 5: attempt '1.5'"),
        ("o.csv", CLEAN + ",h,a,1,1,1\n", "row 5: task is empty"),
        ("o.csv", CLEAN + "t,h,a,1,1,0,5\n", "row 5: 7 cells under a header of 6"),
        ("o.csv", CLEAN + '"t,h,a,1,1,0\nu,h,a,1,1,0\n', "row 5: .*quotation"),
        ("o.csv", "task,harness,verdict\nt,h,resolvd\n", "row 2: verdict 'resolvd'.*Did you mean 'resolved'"),
        ("o.csv", "task,harness,verdict,reward\nt,h,no_patch,1\n", "row 2: reward '1' contradicts"),
        ("o.csv", "task,agent,reward\nt,h,1\n", "no 'harness' column.*'agent'"),
        ("o.csv", "task,harness,score\nt,h,1\n", "no 'verdict' or 'reward' column"),
        ("o.csv", "task,harness,reward,Reward\nt,h,1,0\n", "two columns called 'reward'"),
        ("o.csv", "task,harness,reward\n", "no outcomes"),
        ("o.csv", "", "no outcomes"),
        ("o.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("o.jsonl", '\n{"task": 1, "harness": "h", "reward": [1]}', r"row 2: reward '\[1\]'"),
        ("o.jsonl", '{"task": 1}\n{"task"', "row 2: not JSON"),
        ("o.jsonl", "[]", "row 1: not an object"),
        ("o.parquet", CLEAN, "not a Parquet table"),
    ],
)
def test_bad_input_is_named_by_file_row_and_value(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.csv"):
        read_outcomes(tmp_path / "absent.csv")


task_names = st.text('ab07é,;"\t\n |', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(task_names, st.sampled_from([0, 1, None])), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_quotes_comes_back_in_order(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("task", "reward", "harness"), *((*r, "h") for r in rows)]
        )
    assert read_outcomes(path).select("task", "reward").rows() == rows


@given(st.text('th01,;"\n\r {}:\x00', max_size=30), st.sampled_from(["", "task,harness,reward\nt,h,1\n"]))
def test_any_text_gives_valid_rewards_or_an_input_error(tmp_path_factory, noise, start):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_text(start + noise)
    try:
        assert set(read_outcomes(path)["reward"]) <= {0, 1, None}
    except InputError as error:
        assert "noise.csv" in str(error)


def test_inline_rewards_retries_and_action_labels_are_checked_by_row(read):
    text = (
        "task,harness,reward,Inline Reward,retries,action_labels\nt,h,0,TRUE,2,Search  test+edit\nt,h,1,,,\n"
    )
    assert read(text).select("inline_reward", "retries", "action_labels").rows() == [
        (1, 2, "search test+edit"),
        (None, None, None),
    ]
    for old, new in (("TRUE", "maybe"), ("Search", "think"), ("2", "-2")):
        with pytest.raises(InputError, match=f"row 2: .* '{new}"):
            read(text.replace(old, new))


@given(st.text("'=+-@a,\"", min_size=1))
def test_a_name_that_was_guarded_for_spreadsheets_reads_back_as_it_was(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "guarded.csv"
    table = pl.DataFrame({"task": [name], "harness": "h", "reward": 1}).with_columns(guarded(pl.col("task")))
    table.write_csv(path)
    assert table["task"][0][0] not in "=+-@"
    assert read_outcomes(path)["task"].to_list() == [name]
