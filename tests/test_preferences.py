"""Preference pairs and prompts, in each layout and each kind of file."""

import csv
import gzip
import io
import json
import tracemalloc
import warnings

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from course_lib.data import read_preferences, read_prompts, records
from course_lib.errors import InputError, Notice
from tests.conftest import ROOT


def said(role, content):
    return {"role": role, "content": content}


ASKED, FOUR, FIVE = (
    said("user", "2+2?"),
    said("assistant", "It is 4."),
    said("assistant", "It is 5."),
)
SOUP = ("The café was", " lovely.", " lousy.")
SUM = ("\n\nHuman: 2+2?\n\nAssistant:", " It is 4.", " It is 5.")
EARLIER = "\n\nHuman: Hi\n\nAssistant: Hello."
ARENA = {"prompt": '["2+2?"]', "response_a": '["It is 5."]', "response_b": '["It is 4."]'}
VOTES = {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}
LAYOUTS = {
    "explicit": ({"prompt": "The café was", "chosen": " lovely.", "rejected": " lousy."}, SOUP),
    "no space": ({"prompt": "The café was", "chosen": "lovely.", "rejected": "lousy."}, SOUP),
    "space in the prompt": (
        {"prompt": "The café was ", "chosen": "lovely.", "rejected": "lousy."},
        SOUP,
    ),
    "implicit": ({"chosen": "The café was lovely.", "rejected": "The café was lousy."}, SOUP),
    "prompt repeated": (
        {
            "prompt": "The café was",
            "chosen": "The café was lovely.",
            "rejected": "The café was lousy.",
        },
        SOUP,
    ),
    "conversational": ({"prompt": [ASKED], "chosen": [FOUR], "rejected": [FIVE]}, SUM),
    "conversational, implicit": ({"chosen": [ASKED, FOUR], "rejected": [ASKED, FIVE]}, SUM),
    "hh-rlhf": (
        {"chosen": EARLIER + SUM[0] + SUM[1], "rejected": EARLIER + SUM[0] + SUM[2]},
        (EARLIER + SUM[0], *SUM[1:]),
    ),
    "ultrafeedback": (
        {
            "prompt": "2+2?",
            "chosen": [ASKED, FOUR],
            "rejected": [ASKED, FIVE],
            "score_chosen": 8.5,
            "score_rejected": 2.0,
        },
        SUM,
    ),
    "openai": (
        {
            "input": {"messages": [ASKED]},
            "preferred_output": [FOUR],
            "non_preferred_output": [FIVE],
        },
        SUM,
    ),
    "alpaca": (
        {"instruction": "Add.", "input": "2 and 2", "chosen": "4", "rejected": "5"},
        ("\n\nHuman: Add.\n2 and 2\n\nAssistant:", " 4", " 5"),
    ),
    "alpaca, no input": (
        {"instruction": "2+2?", "chosen": "It is 4.", "rejected": "It is 5."},
        SUM,
    ),
    "arena": (ARENA | VOTES, SUM),
    "arena, plain cells": (
        {"prompt": "2+2?", "response_a": "It is 5.", "response_b": "It is 4."} | VOTES,
        SUM,
    ),
}


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
        for row in rows
    )
    return text.getvalue()


def as_lines(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


CONTAINERS = {
    "a.jsonl": as_lines,
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "lines.json": lambda rows: as_lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "a.csv": as_csv,
    "titled.csv": lambda rows: f'"Pairs, June\n\n{as_csv(rows, ";")};;\n',
    "unicode.txt": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "a.parquet": as_parquet,
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(folder, *rows, **options):
    return read_preferences(saved(folder, "a.jsonl", as_lines(rows) + "\n"), **options)


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_kind_of_file(tmp_path, layout, name):
    row, expected = LAYOUTS[layout]
    with warnings.catch_warnings(action="error"):
        pairs = read_preferences(saved(tmp_path, name, CONTAINERS[name]([row, row])))
    assert [pair[:3] for pair in pairs] == [expected] * 2


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("It is good", "It is good enough", "It is"),
        ("I don't mind", "I don't care", "I don't"),
        ("So I don't", "So I do not", "So I"),
        ("2+2=4", "2+2=5", "2+2="),
        ("Name:\nAnna", "Name:\nAnne", "Name:\n"),
        ("汤很好喝", "汤很冷", "汤很"),
    ],
)
def test_a_shared_start_never_ends_inside_a_word(tmp_path, chosen, rejected, prompt):
    assert read(tmp_path, {"chosen": chosen, "rejected": rejected})[0].prompt == prompt


words = st.lists(st.sampled_from(["a", "ab", "b.", "é"]), min_size=1, max_size=4).map(" ".join)


@given(words, words, words)
def test_splitting_loses_nothing(tmp_path_factory, start, first, second):
    if first != second:
        texts = {"chosen": f"{start} {first}", "rejected": f"{start} {second}"}
        with warnings.catch_warnings(action="ignore"):
            *found, _ = read(tmp_path_factory.mktemp("pairs"), texts, LAYOUTS["explicit"][0])
        for pair in found:
            assert [pair.prompt + pair.chosen, pair.prompt + pair.rejected] == list(texts.values())
            assert not (
                pair.prompt[-1].isalpha()
                and (pair.chosen[0].isalpha() or pair.rejected[0].isalpha())
            )


@pytest.mark.parametrize(
    ("prompt", "response"), [("Well", ", no"), ("It", "'s fine"), ("Q:\n", "yes"), ("汤很", "好")]
)
def test_no_space_is_added_where_none_belongs(tmp_path, prompt, response):
    assert read(tmp_path, {"prompt": prompt, "chosen": response, "rejected": "x"})[0][:2] == (
        prompt,
        response,
    )


def test_every_row_is_accounted_for(tmp_path):
    good = LAYOUTS["explicit"][0]
    rows = [
        good,
        good | {"chosen": None},
        good | {"chosen": " lousy."},
        good | {"prompt": " "},
        {"chosen": "Yes", "rejected": "No"},
        good | {"score_chosen": 3, "score_rejected": 3},
        ARENA | {"winner_model_a": 0, "winner_model_b": 0, "winner_tie": 1},
        {"chosen": [ASKED, FOUR], "rejected": [said("user", "3+3?"), FIVE]},
        {name: json.dumps([text, "more"]) for name, text in zip(ARENA, "abc", strict=True)} | VOTES,
        good | {"chosen": " lousy.", "rejected": " lovely."},
    ]
    with pytest.warns(Notice, match="3 pairs from 10 rows"):
        report = read(tmp_path, *rows).report
    assert list(report.skipped.values()) == [[2], [3], [4], [5], [6], [7], [8]]
    assert (list(report.cut.values()), list(report.noted.values())) == ([[9]], [[10]])


def test_an_unknown_role_is_not_made_part_of_the_prompt(tmp_path):
    row = LAYOUTS["conversational"][0]
    with pytest.warns(Notice, match="1 skipped: a message is not from"):
        pairs = read(
            tmp_path,
            row | {"prompt": [said("tool", "4")]},
            row | {"prompt": [said(" User ", "2+2?")]},
        )
    assert [pair[:3] for pair in pairs] == [SUM]


def test_a_chat_template_can_be_given(tmp_path):
    pair = read(tmp_path, LAYOUTS["openai"][0], render=lambda turns: f"<u>{turns[0]['content']}\n")[
        0
    ]
    assert pair[:2] == ("<u>2+2?\n", "It is 4.")


GOOD = as_lines([LAYOUTS["explicit"][0]])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "prompt,chosen\na,b", "line 2: the column 'rejected' is missing"),
        ("a.csv", "a,b,c\n1,2,3", "line 1: the column 'prompt' is missing"),
        ("a.csv", "prompt,chosen,rejected\nSo, then,a,b", "line 2: has 4 cells"),
        ("a.csv", "prompt,chosen,rejected\na,b,b", "0 pairs from 1 row"),
        ("a.jsonl", GOOD + '{"prompt": "a", "chosen": "b"}', "line 2: the column 'rejected'"),
        ("a.jsonl", GOOD * 2 + '{"prompt": "a", "cho', "line 3: is not valid JSON"),
        (
            "a.jsonl",
            GOOD + '{"prompt": "a", "chosen": NaN, "rejected": "b"}',
            "line 2: 'chosen' is nan",
        ),
        (
            "a.jsonl",
            GOOD + GOOD.replace("}", ', "score_chosen": NaN, "score_rejected": 1}'),
            "line 2: 'score_chosen'",
        ),
        ("a.jsonl", GOOD + as_lines([ARENA | VOTES | {"winner_tie": 1}]), "line 2: exactly one"),
        ("a.json", "[1, 2]", "item 1: holds a int"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        (
            "a.json",
            json.dumps([{"chosen": "a" * 1_000_001, "rejected": "b"}]),
            "the limit is 1,000,000",
        ),
        ("a.xlsx", b"PK\x03\x04...", "Save the sheet as CSV"),
        ("a.parquet", b"PAR1...", "damaged Parquet"),
        ("a.gz", b"\x1f\x8b...", "damaged gzip"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_name_place_and_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_preferences(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("row", "hints"),
    [
        ({"prompt": "a"}, ["For prompts alone"]),
        ({"prompt": "a", "good": "b", "bad": "c"}, ["It also has", "For prompts alone"]),
        ({"prompt": "a", "rejected": "b", "good": "c"}, ["It also has"]),
        ({"prompt": "a", "response_a": "b"}, []),
        ({"prompt": "a", "chosen": "b", "rejected": ["is missing"], "id": 1}, []),
    ],
)
def test_a_hint_goes_only_with_the_missing_column_that_it_could_explain(tmp_path, row, hints):
    with pytest.raises(InputError) as refusal:
        read_preferences(saved(tmp_path, "a.jsonl", as_lines([row])))
    said = str(refusal.value)
    assert [hint for hint in ("It also has", "For prompts alone") if hint in said] == hints


@pytest.mark.parametrize("name", CONTAINERS)
def test_too_many_rows_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        read_preferences(saved(tmp_path, name, CONTAINERS[name]([LAYOUTS["explicit"][0]] * 3)))


@pytest.mark.parametrize(
    ("limit", "content", "cause"),
    [
        (10_000, GOOD * 1000, "unpacks to more"),
        (2 * 10**6, "\n" * (2 * 10**6 + 1), "unpacks to more than the limit of 2 MB"),
    ],
    ids=["far past", "one byte past"],
)
def test_a_small_file_may_not_unpack_to_a_huge_one(tmp_path, monkeypatch, limit, content, cause):
    monkeypatch.setattr(records, "MAX_BYTES", limit)
    with pytest.raises(InputError, match=cause):
        read_preferences(saved(tmp_path, "a.gz", gzip.compress(content.encode())))


def test_other_encodings(tmp_path):
    with pytest.warns(Notice, match="Windows-1252"):
        assert (
            read_preferences(
                saved(tmp_path, "a.csv", as_csv([LAYOUTS["explicit"][0]]).encode("cp1252"))
            )[0][:3]
            == SOUP
        )
    russian = saved(tmp_path, "b.csv", "prompt;chosen;rejected\nСуп;хорош;плох".encode("cp1251"))
    assert read_preferences(russian, encoding="cp1251")[0][:3] == ("Суп", " хорош", " плох")
    with pytest.warns(Notice, match="Windows-1252. If 'Ñóï"):
        read_preferences(russian)
    with pytest.raises(InputError, match="is not utf-8"):
        read_preferences(russian, encoding="utf-8")
    with pytest.raises(InputError, match="no encoding 'klingon'"):
        read_preferences(russian, encoding="klingon")


PROMPTS = ["Well, then", 'She said "no"']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(PROMPTS)),
        ("a.csv", "Prompt\n" + "\n".join(PROMPTS)),
        ("b.csv", as_csv([{"id": 1, "prompt": prompt} for prompt in PROMPTS], ";")),
        ("a.json", json.dumps(PROMPTS)),
        ("a.jsonl", as_lines({"prompt": prompt, "more": 1} for prompt in PROMPTS)),
        ("a.parquet", as_parquet([{"prompt": prompt} for prompt in PROMPTS])),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_prompts(tmp_path, name, content):
    assert read_prompts(saved(tmp_path, name, content)) == PROMPTS


def test_repeated_prompts_are_announced(tmp_path):
    with pytest.warns(Notice, match=r"1 skipped: it repeats an earlier prompt \(line 3\)"):
        assert read_prompts(saved(tmp_path, "a.txt", "a\nb\na\n")) == ["a", "b"]


def test_the_command_on_the_example(course, tmp_path):
    saved(tmp_path, "pairs.csv", (ROOT / "examples/story_pairs.csv").read_bytes())
    status, out, err = course("read pairs.csv --json")
    result = json.loads(out)
    assert (status, err, result["kept"], len(result["items"])) == (0, "", 56, 56)
    assert result["skipped"] == {
        "a response is empty": [29],
        "the two responses are the same": [46],
    }
    assert "[red]p" in course("read pencil.csv --prompts")[1]


def test_a_repeated_header_is_skipped_however_it_is_spelled(tmp_path):
    header = "Prompt,Chosen,Rejected,score-chosen,Score rejected\n"
    with pytest.warns(Notice, match="1 skipped: it repeats the header"):
        assert len(read_preferences(saved(tmp_path, "a.csv", f"{header}a,b,c,2,1\n{header}"))) == 1


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_prompt_under_another_name_is_not_dropped_in_silence(tmp_path, name):
    row = {"query": "Capital of France?", "chosen": "It is Paris.", "rejected": "It is Rome."}
    with pytest.warns(Notice, match="rename that: 'query'"):
        read_preferences(saved(tmp_path, name, CONTAINERS[name]([row, row])))


@pytest.mark.parametrize("row", [{"prompt": "def f():\n"}, {"instruction": "Go on."}])
def test_indentation_is_kept(tmp_path, row):
    rows = [row | {"chosen": "    return 1, 2", "rejected": "pass"}]
    name = "a.csv" if "prompt" in row else "a.json"
    assert (
        read_preferences(saved(tmp_path, name, CONTAINERS[name](rows)))[0].chosen
        == "    return 1, 2"
    )


def test_other_spellings_of_a_tie_and_of_no_value(tmp_path):
    text = (
        "prompt,chosen,rejected,chosen-rating,rejected-rating\na,b,c,2,1\na,b,c,1,1\na,#N/A,c,2,1"
    )
    with pytest.warns(Notice, match="1 pair from 3 rows"):
        read_preferences(saved(tmp_path, "a.csv", text))
    with pytest.raises(InputError, match="names a response"):
        read_preferences(
            saved(tmp_path, "b.csv", "prompt,response_a,response_b,chosen,rejected\np,x,y,A,B")
        )


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)])
def test_a_small_file_takes_little_memory(tmp_path, name, pack):
    path = tmp_path / name
    path.write_bytes(pack(b'{"prompt": "a", "chosen": " b", "rejected": " c"}\n'))
    tracemalloc.start()
    try:
        assert len(read_preferences(path)) == 1
        assert tracemalloc.get_traced_memory()[1] < records.MAX_BYTES / 20
    finally:
        tracemalloc.stop()
