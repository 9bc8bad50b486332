import warnings

import pytest
import torch
from hypothesis import given
from pytest import approx

from course_lib.data import task_table
from course_lib.errors import InputError, Notice
from course_lib.worlds import read_table, write_table
from tests.small_worlds import tables, world_of
from tests.tiny_networks import perturbed

HEADER = "prompt,response,probability,reward\n"
CLEAN = HEADER + "é,a,0.25,1\né,a b,0.75,0\n"


def read(folder, content):
    path = folder / "task.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path)


def probabilities(world):
    return world.enumeration.logp(world.reference).exp()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN + ",,,\n\n",
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("0.25", '"0,25"').replace("0.75", '"0,75"'),
        CLEAN.replace("0.25", "25%").replace("0.75", "75%"),
        "sep=;\nThe reward; by prompt\n;;;\n" + CLEAN.replace(",", ";").replace("\n", ";;\r"),
        "My table, final\n\n" + CLEAN.replace(",", ", "),
        'Reward,note, Prompt ,response,probability\n1,,é,a,.25\n0,"x,y",é,a  b,7.5e-1',
    ],
)
def test_ordinary_spellings_give_the_clean_result(tmp_path, content):
    with warnings.catch_warnings(action="error"):
        world = read(tmp_path, content)
    assert (world.prompts, world.enumeration.responses) == (("é",), (("a", "a b"),))
    assert probabilities(world)[0].tolist() == approx([0.25, 0.75])
    assert world.reward(world.enumeration.batch).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("prompt,response,reward\np,a,1", "line 1: the column 'probability' is missing"),
        (HEADER.strip() + ",reward\np,a,1,1,0", "'reward' appears twice"),
        (CLEAN.replace(",", "|"), "separated by commas, semicolons or tabs"),
        (HEADER.replace(",", ";") + "p;a;1;1.234", "line 2: the reward '1.234' could be a decimal"),
        (HEADER + 'p,a,1,"1,234"', "line 2: the reward '1,234' could be a decimal"),
        (
            HEADER.replace(",", ";") + "p;a;0,5;0.5",
            "line 2: the reward '0.5' is not a number with a decimal comma",
        ),
        (HEADER.strip() + ",,\np,a,0,5,1,", "line 2: has 6 cells"),
        (CLEAN + "é,c,-0.1,0", "line 4: the probability -0.1 is negative"),
        (CLEAN + "é,c,nan,0", "line 4: the probability 'nan'"),
        (CLEAN + "é,c,0,inf", "line 4: the reward 'inf'"),
        (CLEAN + "é,c,0,1e200", "line 4: the reward 1e200 is past"),
        (CLEAN + "é,c,0,", "line 4: the reward ''"),
        (CLEAN + "é,c,0,5,1", "line 4: has 5 cells"),
        (CLEAN + ",c,0,1", "line 4: the prompt is empty"),
        (CLEAN + 'é,"c,0,1', "line 4: is not valid CSV"),
        (CLEAN + "é,a,0.25,0", "line 4: .* also on line 2"),
        (CLEAN + "Total,,1,1", "'Total' has no response"),
        (CLEAN + "q,a,0,1", "every response to 'q' has probability 0"),
        (CLEAN + f"q,{'a ' * 257},1,1", "line 4: the response has 257 tokens"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "no byte order mark"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_place_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"task.csv.*{cause}"):
        read(tmp_path, content)


def test_windows_text_is_read_with_a_notice(tmp_path):
    with pytest.warns(Notice, match="Windows-1252"):
        assert read(tmp_path, CLEAN.replace("é", "“é” €").encode("cp1252")).prompts == ("“é” €",)


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (CLEAN.replace("é", "привет").encode("cp1251"), "ïðèâåò"),
        (CLEAN.encode() + "é,c,1,1".encode("cp1252"), "Ã©"),
    ],
)
def test_a_wrong_guess_at_the_encoding_is_shown_in_the_notice(tmp_path, content, shown):
    with pytest.warns(Notice, match=f"read as Windows-1252. If '{shown}.* name its encoding"):
        read(tmp_path, content)


def test_other_numbers_settle_what_a_comma_means(tmp_path):
    world = read(tmp_path, "prompt;response;probability;reward\np;a;0,5;1,234\np;b;0,5;−1.234,5")
    assert world.reward(world.enumeration.batch).tolist() == [[1.234, -1234.5]]


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(task_table, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("rows", "notice"),
    [
        ("p,a,1,0\np,b,3,0", "sum to 4"),
        ("p,a,0.5e308,0\np,b,1.5e308,0", "sum to inf"),
        ("p,a,0.25,0\np,b,0.75,0\np,a,0.25,0", "counted once"),
    ],
)
def test_what_was_adjusted_is_announced(tmp_path, rows, notice):
    with pytest.warns(Notice, match=notice):
        assert probabilities(read(tmp_path, HEADER + rows))[0].tolist() == approx([0.25, 0.75])


@given(tables.filter(lambda table: all(list(rows) != [""] for rows in table.values())))
def test_a_saved_policy_reads_back_at_full_precision(tmp_path_factory, table):
    world, path = world_of(table), tmp_path_factory.mktemp("saved") / "policy.csv"
    policy = perturbed(world.new_policy())
    write_table(path, world, policy)
    saved = read_table(path)
    assert saved.enumeration.responses == world.enumeration.responses
    expected = world.enumeration.logp(policy).exp()
    assert torch.allclose(probabilities(saved), expected, rtol=1e-13, atol=0)


def test_saving_keeps_text_as_text_and_overwrites_nothing(tmp_path):
    world = world_of({'=1+1,"x"': {"@a": (1, -1), "-b": (1, 0)}})
    path = tmp_path / "policy.csv"
    write_table(path, world, world.reference)
    assert path.read_text().splitlines()[1].startswith('" =1+1,""x""", @a,')
    assert read_table(path).prompts == world.prompts
    with pytest.raises(InputError, match="already exists"):
        write_table(path, world, world.reference)
