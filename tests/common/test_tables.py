"""Tables as spreadsheets, R, pandas and sample sheets write them."""

import json

import pytest

from runutils.common.cli import exits, messages
from runutils.common.jobs import lists
from runutils.common.jobs.tables.table import Table


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(messages, "say", (lines := []).append)
    return lines


@pytest.fixture
def read(monkeypatch, said):
    def read(text, *names, code=""):
        monkeypatch.setattr(lists, "read_all", lambda by_nul: iter([text.encode().split(b"\n")]))
        batches = Table([code, *(f"{{{name}}}" for name in names)]).read_rows(list(names))
        return ["|".join(json.loads(row).values()) for batch in batches for row in batch]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "sep=|\nname|rate\na|1\nb|2",
        '"sep=;"\nname;rate\na;1\nb;2',
        "name,rate\na,1\n\n,\nb,2\n",
        "name,rate\na,1\nname,rate\nb,2",
        "name,rate\na,1\n\n\ufeffName,Rate\nb,2",
        '"","name","rate"\n"1","a",1\n"2","b",2',
        ",name,rate\n0,a,1\n,name,rate\n0,b,2",
        'name,rate,"two\nlines"\na,1,x\nb,2,y',
        '"two\nlines"\tname\trate\nx\ta\t1\ny\tb\t2',
        'name,rate\na,="1"\nb,"=""2"""',
        'name , rate\na    , 1 \nb    , "2"',
        "# a remark\n" * 500 + "name,rate\na,1\nb,2",
        "[Header],\n" + "key,value\n" * 50 + ",\n[Data],\nname,rate\na,1\nb,2",
    ],
)
def test_the_same_rows(read, said, text):
    assert (read(text, "name", "rate"), said) == (["a|1", "b|2"], [])


def test_the_header_of_one_column_is_named_when_it_comes_again(read, said):
    assert (read("name\na\nname\nb", "name"), len(said)) == (["a", "b"], 1)


def test_blanks_within_quotes_stay(read):
    assert read('name,rate\n" a ",1 ', "name", "rate") == [" a |1"]


@pytest.mark.parametrize("units", ["----,----", ",(kg)", "-,[m/s]"])
def test_a_row_of_units_is_left_out_and_named(read, said, units):
    assert (read(f"name,rate\n{units}\na,1", "name"), len(said)) == (["a"], 1)


@pytest.mark.parametrize(
    "preamble",
    [
        "Name\n\n",
        "Name,,\n,,\n",
        "Name,March\n\n",
        "Date,today\nName,March\nBy,me\n\n",
        "[Header]\nName,March\nDate,today\n\n[Reads]\n151\n\n[Data]\n",
    ],
)
def test_a_preamble_may_have_the_name_that_is_wanted(read, preamble):
    assert read(f"{preamble}name,rate,note\na,1,x\nb,2,y", "name") == ["a", "b"]


@pytest.mark.parametrize(
    "below",
    [
        "[Cloud_Data]\nname,project\nc,p",
        ",,\n[Settings],,\nkey,value,",
        "\nname,project,owner,size\nc,p,o,s",
        "\nrate,name,note\n3,c,z",
        ",,\ncity,state,\nBern,BE,",
        "\nkey,value\nk,v",
        "\nCities\ncity,zip\nBern,3000",
        "\nTable 2\nx",
        "Total,3,",
        "\nTotal,3.5,",
        "\nExported on Monday",
        "(2 rows)",
        "# the end",
        "\nFor internal use,,",
    ],
)
def test_what_stands_below_the_table_is_left_out_and_named(read, said, below):
    assert read(f"name,rate,note\na,1,x\nb,2,y\n{below}\n", "name") == ["a", "b"]
    assert len(said) == 1


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name,city\na,Bern\n\nb,Oslo\nc,Rome", "a b c"),
        ("name,note\na,x\n\nb\nc,y", "a b c"),
        ("name,rate\na,1\n\nb,NA\nc,3", "a b c"),
        ("name,rate\na,1\n\nb,auto\nc,3", "a b c"),
        ("name,rate\na,1\n\nb\nc,3", "a b c"),
        ("name,rate\nmean,1\ntotal,5", "mean total"),
        ("name,x,y\na,p,q\n\nb,p,\nc,p,", "a b c"),
        ("name\na\n\nb\n[c]\ntotal", "a b [c] total"),
    ],
)
def test_rows_that_only_look_like_an_end(read, said, text, names):
    assert (read(text, "name"), said) == (names.split(), [])


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ('"Big" Al\t1\nb\t2', ['"Big" Al|1', "b|2"]),
        ('"open\t1\nb\t2', ['"open|1', "b|2"]),
        ('"open\t1\n"b" c\t2', ['"open|1', '"b" c|2']),
        ('"a\t5"', ['"a|5"']),
        ('"a ""b"""\t"1"', ['a "b"|1']),
        ('"a \\"b\\""\t1', ['a "b"|1']),
        ('"a\tb"\t1', ["a\tb|1"]),
        ('"two\n\nlines"\t1\nb\t2', ["two\n\nlines|1", "b|2"]),
    ],
)
def test_quotes_between_tabs(read, body, rows):
    assert read(f"name\trate\n{body}", "name", "rate") == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name\trate\n"a\t1\nb\t2\nc\t5"', "line 2 .* up to line 4"),
        ('name,rate\n"a,1\nb,2\nc,5"', "line 2 .* up to line 4"),
        ("name,rate\na,1\nrate,name\n2,b", "line 3 .* another order"),
        ("name,rate\na,1\n\ncity,zip\nBern,3000", "line 4 .* another table"),
        ("name,kind\na,x\n\nowner,name\nc,y", "line 4 .* another table"),
        ("who,rate\na,1\nname,2\nb,3", r"no column \{name\}"),
    ],
)
def test_what_is_ambiguous_is_refused(read, text, cause):
    with pytest.raises(exits.Failure, match=cause):
        read(text, "name")


@pytest.mark.parametrize("code", ["{model.rl}", "f('{model.rl}')", "{a.b}", "{name/.}", "{.}"])
def test_a_mistyped_column_is_refused(read, code):
    with pytest.raises(exits.Failure, match=r"no column .* are: name, model\.lr"):
        read("name,model.lr\na,1", "name", code=code)


@pytest.mark.parametrize("code", ["{ name }", "{name,x}", "{1..3}", "a{2}", "f('{os.sep}')"])
def test_code_in_braces_is_no_column(read, code):
    assert read("Title\nname,model.lr\na,1", "model.lr", code=code) == ["1"]
