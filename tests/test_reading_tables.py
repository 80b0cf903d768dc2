"""Tables, JSON values and numbers, as spreadsheets and scripts write them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading import (
    Origin,
    ReadLog,
    files,
    limits,
    read_json_values,
    read_table,
)
from rtd_jax.data.reading.roles import TEXT, Columns
from rtd_jax.errors import UserError
from rtd_jax.tasks.cells import parse_numbers

ROWS = [("warm, and dry", "1,5"), ("café", "2,5")]


def table(folder, name, text, *, log=None, header=None, **settings):
    (folder / name).write_bytes(text.encode())
    source, config = str(folder / name), ReadConfig(**settings)
    return read_table(source, config, log or ReadLog(), names=["text", "label"], header=header)


def rows(table):
    return [tuple(record.fields.values()) for record in table]


def values(folder, text, log=None):
    (folder / "a.json").write_bytes(text.encode())
    return list(read_json_values(str(folder / "a.json"), ReadConfig(), log or ReadLog()))


@pytest.mark.parametrize("names", [("text", "score"), ("Satz", "Note")])
@pytest.mark.parametrize(
    "text",
    [
        '{},{}\n"warm, and dry","1,5"\ncafé,"2,5"',
        '{} , {}\n "warm, and dry", "1,5"\n cafe\u0301 , "2,5"\n',
        "\ufeff{};{}\r\nwarm, and dry;1,5\r\ncafé;2,5\r\n",
        "{}\t{}\rwarm, and dry\t1,5\rcafé\t2,5\r",
        "{}|{}\nwarm, and dry|1,5\ncafé|2,5\n",
        "sep=~\n{}~{}\nwarm, and dry~1,5\ncafé~2,5\n",
        "\n{};{};;\n;;;\nwarm, and dry;1,5;;\n\ncafé;2,5;;\n;;;\n",
        "Survey, second wave;\n;\n{};{}\nwarm, and dry;1,5\ncafé;2,5\n",
        'Survey\n{},{}\n"warm, and dry","1,5"\ncafé,"2,5"\n',
        "{0};{1}\nwarm, and dry;1,5\n{0};{1}\ncafé;2,5\n",
    ],
)
def test_a_sheet_gives_the_same_rows_however_it_was_saved(tmp_path, text, names):
    found = table(tmp_path, "a.csv", text.format(*names))
    assert found.columns == names
    assert rows(found) == rows(found) == ROWS


@pytest.mark.parametrize("title", ["Exported,today\n\n", "Details,,Values\n", "Survey\n"])
def test_a_title_as_wide_as_the_header_is_passed_over(tmp_path, title):
    assert rows(table(tmp_path, "a.csv", f"{title}id,text,label\n1,a,b\n")) == [("1", "a", "b")]


@pytest.mark.parametrize("title", ["", "My export\n"])
def test_a_single_column_keeps_its_commas(tmp_path, title):
    found = table(tmp_path, "a.csv", f'{title}text\nyes, please\nno, thanks\n"a ""b"""\n')
    assert rows(found) == [("yes, please",), ("no, thanks",), ('a "b"',)]


def test_a_row_whose_label_is_a_usual_column_name_is_not_the_header(tmp_path):
    text = "id,comment,kind\r\r\n1,a fine day,news\r\r\n2,nice,review\r\r\n"  # csv on Windows
    expected = [("1", "a fine day", "news"), ("2", "nice", "review")]
    assert rows(table(tmp_path, "a.csv", text)) == expected


def test_records_know_their_lines_and_skips_are_counted(tmp_path):
    log = ReadLog()
    found = table(tmp_path, "a.csv", 'Survey\ntext,label\n"a\nb",1\n,\n\nc,2\n', log=log)
    assert [record.origin.line for record in found] == [3, 7]
    assert log.summary()["skipped"] == {
        "title above the header": {"count": 1, "first": f"{tmp_path}/a.csv, line 1"},
        "empty row": {"count": 2, "first": f"{tmp_path}/a.csv, line 5"},
    }


cell = st.text('ab1 ,;|"\né', max_size=12).map(lambda text: text.strip() or "x")


@given(
    st.lists(st.tuples(cell, cell), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, cells, delimiter, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *cells])
    assert rows(table(tmp_path_factory.mktemp("sheet"), "a.csv", out.getvalue())) == cells


@given(st.lists(st.sampled_from(['"a', 'a"', 'a "b" c', '"a" b', "a"]), min_size=1, max_size=6))
def test_stray_quotes_in_a_tsv_never_swallow_rows(tmp_path_factory, texts):
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    found = table(tmp_path_factory.mktemp("sheet"), "a.tsv", content)
    assert rows(found) == [("1", text) for text in texts]


def test_a_stray_quote_far_down_a_tsv_is_text(tmp_path):
    found = table(tmp_path, "a.tsv", "text\tlabel\n" + "a\t1\n" * 999 + '"b\t0\nc\t1\n')
    assert rows(found)[-2:] == [('"b', "0"), ("c", "1")]


def test_a_headerless_unquoted_file_keeps_its_first_row_and_its_quotes(tmp_path):
    found = table(tmp_path, "a.tsv", '1\t\t"a, b, c"\n0\t*\td\n', header=[*"xyz"], quotes="text")
    assert found.columns == ("x", "y", "z")
    assert rows(found) == [("1", "", '"a, b, c"'), ("0", "*", "d")]


def test_columns_are_found_whatever_their_case_and_spaces(tmp_path):
    found = table(tmp_path, "a.csv", " Text ,Gold  Label\na,b\n")
    assert [found.find(n) for n in ("text", "gold label", "x")] == ["Text", "Gold  Label", None]
    with pytest.raises(UserError, match=r"line 1 .*'Text', .*mean 'Text'.*--set data\.text_field="):
        Columns(found, ReadConfig(text_field="Txt")).require(TEXT)


def test_an_ambiguous_delimiter_is_asked_for(tmp_path):
    with pytest.raises(UserError, match=r"both ';' and ','.*--delimiter"):
        table(tmp_path, "a.csv", "a,b;c\n1,2;3\n")
    assert rows(table(tmp_path, "a.csv", "a,b;c\n1,2;3\n", delimiter=";")) == [("1,2", "3")]


def test_json_records_share_their_columns(tmp_path):
    text = '{"text": " e\u0301 ", "tags": [" a"]}\n{"TEXT ": "b", "label": 1}\n'
    assert [record.fields for record in table(tmp_path, "a.jsonl", text)] == [
        {"text": "é", "tags": ["a"], "label": None},
        {"text": "b", "tags": None, "label": 1},
    ]


def test_the_files_of_a_folder_make_one_table_if_their_columns_agree(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\n")
    (tmp_path / "b.csv").write_text("Label;Text\n2;b\n")
    assert rows(read_table(str(tmp_path), ReadConfig(), ReadLog())) == [("a", "1"), ("b", "2")]
    (tmp_path / "c.csv").write_text("text,kind\nc,3\n")
    with pytest.raises(UserError, match=r"c\.csv, line 1 has the columns 'text', 'kind'"):
        rows(read_table(str(tmp_path), ReadConfig(), ReadLog()))


REFUSED = [
    ("a.csv", "text,label\na,b,1\nc,d,0\n", r"line 2: .*2 columns, but this row has 3"),
    ("a.csv", "text,label\na,1\nb\n", r"line 3: .*2 columns, but this row has 1"),
    ("a.csv", 'text,label\na,1\n"b,1\nc,0\n', r"line 3: a cell opens with a quote"),
    ("a.csv", "text,text\na,b\n", r"two columns named 'text'"),
    ("a.csv", "\n", r"is empty"),
    ("a.jsonl", '{"a": 1}\n{"a": 2,}\n{"a": 3}\n', r"line 2 is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n{"a": "cut', r"line 2 is not valid JSON"),
    ("a.jsonl", '{"a": 1, "a": 2}', r"the key 'a' has two values"),
    ("a.json", '[{"a": 1},\n{"a": 2}', r"line 2 is not valid JSON"),
    ("a.json", "[1, 2]", r"record 1 is 1, which has no named fields"),
    ("a.json", '{"a":' * 101 + "1" + "}" * 101, r"limit of 100 levels"),
    ("a.json", "[" * 10**6, r"limit of 100 levels"),
]


@pytest.mark.parametrize(("name", "text", "message"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_a_broken_table_is_refused_with_its_line(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        rows(table(tmp_path, name, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "a" * 300_000),
        ("a.csv", "text\n" + "a" * 300_000),
        ("a.csv", 'text\n"' + "a\n" * 150_000),
    ],
    ids=["json", "line", "cell"],
)
def test_a_record_above_the_limit_is_refused(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_RECORD", 100_000)
    with pytest.raises(UserError, match=r"line 2: .*limit of 100,000 characters"):
        rows(table(tmp_path, name, text))


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
objects = st.dictionaries(st.text(), scalars | st.lists(scalars, max_size=3), max_size=3)


@given(st.lists(objects | scalars, max_size=5), st.integers(4, 30))
def test_json_values_come_back_untouched_wherever_blocks_end(tmp_path_factory, expected, block):
    folder = tmp_path_factory.mktemp("json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK", block)
        as_lines = values(folder, "\n\n".join(map(json.dumps, expected)))
        as_array = values(folder, json.dumps(expected, indent=1))
    assert [value for _, value in as_lines] == [value for _, value in as_array] == expected
    assert [origin.line for origin, _ in as_lines] == list(range(1, 2 * len(expected), 2))


def test_half_a_surrogate_pair_is_replaced_in_place_and_counted(tmp_path):
    log = ReadLog()
    [(_, value)] = values(tmp_path, r'{"a": " e\u0301\ud83d \ud83d\ude00"}', log)
    assert value == {"a": " e\u0301\ufffd 😀"}
    assert [skipped["count"] for skipped in log.summary()["skipped"].values()] == [1]


def numbers(cells, decimal="auto"):
    return parse_numbers([(Origin("a.csv", n), c) for n, c in enumerate(cells, start=1)], decimal)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1.5", " -2 ", 3, 0.25, "1e-3", ".5"], "auto", [1.5, -2, 3, 0.25, 0.001, 0.5]),
        (["1,5", "−2", "1,234", "1.000,5"], "auto", [1.5, -2, 1.234, 1000.5]),
        (["1,234", "0.5", "1\xa0000"], "auto", [1234, 0.5, 1000]),
        (["0,125"], "auto", [0.125]),
        (["1,234"], "comma", [1.234]),
        (["1,234"], "point", [1234]),
        (["1.234"], "comma", [1234]),
    ],
)
def test_a_column_settles_its_decimal_mark(caplog, cells, decimal, expected):
    assert numbers(cells, decimal) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2", "1,234"], r"line 2: '1,234' is 1234 .* 1\.234 .*data\.decimal"),
        (["5.000", "3.800"], r"line 1: '5.000' is 5 .* 5000 .*data\.decimal"),
        (["1.5", "2,5"], r"line 2 has '2,5'.*line 1 has '1\.5'.*data\.decimal"),
        *(
            (["1", cell], r"line 2: .* is not a number")
            for cell in ("", "n/a", "1e999", None, True)
        ),
    ],
)
def test_a_doubtful_number_is_refused(cells, message):
    with pytest.raises(UserError, match=message):
        numbers(cells)
