import csv
import io
import json
import sqlite3
from contextlib import closing
from datetime import date
from functools import partial

import pandas
import pytest
import sqlalchemy
from helpers import kept
from tabulate import tabulate

from arcaeon_instrument._internal.masking.values import Copier

SECRET = "tr0ub4dor-x9"


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def as_grid(rows, edge, ruler):
    header, *rest = [f"{edge} {' | '.join(f'{cell:24}' for cell in row)} {edge}" for row in rows]
    return "\n".join(["The users:", "", header, ruler, *rest, "(2 rows)"])


def drawn(rows, style):
    return tabulate(rows, "firstrow", style)


def inserted(rows):
    names, *values = rows
    tuples = ",\n".join(
        "(" + ", ".join(f"trim('{cell}', 1)" if cell == "bob" else f"'{cell}'" for cell in row) + ")"
        for row in values
    )
    return f"INSERT INTO users ({', '.join(map(json.dumps, names))}) VALUES {tuples};"


def selected(rows):
    def cells(row):
        return ", ".join(f"'{cell}' AS \"{name}\"" for name, cell in zip(rows[0], row, strict=True))

    return " UNION ALL ".join(f"SELECT {cells(row)}" for row in rows[1:])


def from_sqlite(rows):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(selected(rows)).fetchall()


def from_sqlalchemy(rows):
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as database:
        return database.exec_driver_sql(selected(rows)).all()


TABLES = [
    as_csv,
    lambda rows: as_csv(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    lambda rows: as_csv(rows, delimiter="\t", lineterminator="\n").strip(),
    lambda rows: "\ufeff" + as_csv(rows),
    lambda rows: as_grid(rows, "|", "|:---|---|"),
    lambda rows: as_grid(rows, "", "-----+-----"),
    lambda rows: json.dumps({"count": 2, "csv": as_csv(rows)}),
    lambda rows: rows,
    lambda rows: (rows[0], rows[1:]),
    lambda rows: {"description": [(name, None, None) for name in rows[0]], "rows": rows[1:]},
    *(
        partial(drawn, style=style)
        for style in ("simple", "plain", "grid", "fancy_grid", "psql", "github", "rst")
    ),
    lambda rows: pandas.DataFrame(rows[1:], columns=rows[0]),
    lambda rows: str(pandas.DataFrame(rows[1:], columns=rows[0])),
    inserted,
    lambda rows: (
        f"COPY users ({', '.join(map(json.dumps, rows[0]))}) FROM stdin;\n".replace("API Key", "api_key")
        + "".join("\t".join(row) + "\n" for row in rows[1:])
    ),
    from_sqlite,
    from_sqlalchemy,
    lambda rows: as_csv(rows, lineterminator="\n\n"),
    lambda rows: as_csv([*rows[:2], ["# a note"], *rows[2:]]),
    lambda rows: "+--+\n" + as_grid(rows, "|", "+---+---+").partition("\n\n")[2],
    lambda rows: json.dumps(rows, indent=2),
    repr,
    lambda rows: "Result: " + repr([[*rows[0], "at"], *([*row, date(2026, 8, 25)] for row in rows[1:])]),
    lambda rows: "\n".join(map(repr, rows)),
    lambda rows: repr((rows[0], rows[1:])),
    lambda rows: repr([("x", *row) for row in rows]),
    lambda rows: repr({"columns": rows[0], "rows": [tuple(row) for row in rows[1:]]}),
    lambda rows: pandas.DataFrame(rows[1:], columns=rows[0]).to_html(),
    lambda rows: json.dumps({"page": pandas.DataFrame(rows[1:], columns=rows[0]).to_html()}),
    partial(drawn, style="html"),
    lambda rows: "<TABLE>" + "".join("<TR>" + "".join(f"<TD><b>{c}</b>" for c in row) for row in rows),
    lambda rows: {"columns": rows[0], "rows": [tuple(row) for row in rows[1:]]},
    lambda rows: json.dumps({"data": rows[1:], "fields": [{"name": name} for name in rows[0]]}),
]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", ["password", "API Key", "access_token", "db_password"])
@pytest.mark.parametrize("at", range(3))
def test_a_column_of_secrets_is_masked_and_the_others_stay(table, name, at):
    rows = [["user", "note"], ["annabel", 'says "hi", twice'], ["bob", "none yet"]]
    for row, cell in zip(rows, [name, SECRET, "s3cond,one"], strict=True):
        row.insert(at, cell)
    shown = json.dumps(kept(table(rows)))
    assert [part for part in (SECRET, "s3cond", ",one") if part in shown] == []
    assert all(part in shown for part in ("user", "note", "annabel", "twice", "bob", "none yet"))


@pytest.mark.parametrize(
    "value",
    [
        "| Endpoint | Auth |\n|---|---|\n| /orders | required |\n",
        "def connect(\n    user, password,\n    host, port,\n):",
        "<table><tr><th>Endpoint<th>Auth<tr><td>/orders<td>required</table>",
        "<table><tr><td>password</td><td>The user's own</td></tr><tr><td>email</td><td>Where</td></tr>",
        "<table><tr><td>Password:</td><td><input type=password></td></tr><tr><td>Remember</td><td>me</td>",
        "<table><tr><th>a<th>password<tr><td>1<td></table><table><tr><td>x<td>y<tr><td>2<td>refunded",
        "id\tsubject\tstate\n1\tLate parcel\topen\n2\tExpired password\topen\n",
        "[('grant_type', 'password'), ('username', 'alice')]",
        "<table><tr><td>Password</td><td>Required</td></tr></table>",
        "<table><tr><th>user<th>password<tr><td>ann<td>&nbsp;</table>",
        "fields = ['user', 'password', 'email']\nshow('a', 'b', 'c')",
        "token,count\nthe,12\nand,9\n",
        "Enter your password\nand then, press return",
        "name,password\n\nThen, later, we left.",
        "| column | type |\n|---|---|\n| password | varchar |\n| created_at | timestamp |\n",
        " column | type\n---+---\n id | int\n password | varchar\n created_at | timestamp\n",
        "id,event,user\n1,login,bob\n2,reset password,alice\n3,logout,alice\n",
        [["grant_type", "password"], ["username", "alice"], ["scope", "read"]],
        "id,subject\nT1,Forgot password\nT2,Refund invoice 42\n",
        [["T1", "Expired password", "open"], ["T2", "Refund invoice 42", "open"]],
        "| Field | Type |\n|-|-|\n| password | varchar(255) |\n| api_key | Your key |\n",
        "Field      Type          Null\npassword   varchar(255)  NO\ncreated2   datetime      NO\n",
        "    password\n    = read(file2)\n",
        "#define DEPTH_PASS   0x0B96\n",
        "    :return: (username,password)\n    :rtype: (str,str)\n",
        "pass\ntime.sleep(0.1)\n",
        "test,pass,fail\nlogin,1200,3",
        "user,method,result\nalice,password,success\nbob,passkey,failure\n",
        [["user", "Reset my password"], ["assistant", "Done, at 10:15."]],
        {"columns": ["id", "primary_key"], "rows": [[1, "abc123"]]},
    ],
)
def test_what_only_looks_like_a_column_of_secrets_stays(value):
    assert kept(value) == value


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (
            [["deploy", "--token", SECRET], ["login", "--password", "hunter2-abc"]],
            [["deploy", "--token", "[masked:token]"], ["login", "--password", "[masked:password]"]],
        ),
        (
            {"columns": ["password", "user"], "rows": [["hunter2x", "bob"]]},
            {"columns": ["password", "user"], "rows": [["[masked:password]", "bob"]]},
        ),
        ([["user", "password"], ["bob", "abc"]], [["user", "password"], ["bob", "[masked:password]"]]),
        (
            "user|password\n-|-\nbob|abc\n\nitem|count\n-|-\npen|12\n",
            "user|password\n-|-\nbob|[masked:password]\n\nitem|count\n-|-\npen|12\n",
        ),
    ],
)
def test_a_column_is_masked_beside_what_else_is(value, shown):
    assert kept(value) == shown


@pytest.mark.parametrize(
    "text",
    [
        "|Setting|Value|\n|-|-|\n|password|{}|\n|host|db1234|",
        "key,value\nsmtp_password,{}\nhost,db1234\n",
        "smtp_password,{}\nhost,db1234\n",
        "-[ RECORD 1 ]---\nid       | 1\npassword | {}\nhost     | db1234\n",
        "Key         Value\n---         -----\npassword    {}\nhost        db1234\n",
        "password\n{}\n",
        "sqlite> select user,password from u;\nuser,password\nal,{}",
        "id,qty,n\n1,2,3\nid,name,password\n1,al,{}",
        "user,password\nal,{0}\n\ndb_password,name\n{0},bo",
        "user,count(*),cost ($),password\nal,1,2,{}",
        "id, name, password\n1, al, {}",
        'INSERT INTO u (a,password) VALUES ("a","{}")',
        "COPY u (password) FROM stdin;\n{}\n\\.\nCOMMIT;\n",
        "  password  \n------------\n {}\n(1 row)\n",
        "┌─┬─┐\n│ id │ password │\n│ int32 │ varchar │\n├─┼─┤\n│  1 │ {} │\n└─┴─┘\n",
        "┌─┬─┐\n│ id ┆ password │\n│ --- ┆ --- │\n│ i64 ┆ str │\n╞═╪═╡\n│ 1 ┆ {} │\n└─┴─┘\n",
        "| password |\n|---|\n| {} |\n",
    ],
)
def test_only_the_secret_in_a_table_is_masked(text):
    assert kept(text.format(SECRET)) == text.format("[masked:password]")


def test_a_data_frame_is_kept_whole_or_says_how_much_is_not():
    frame = pandas.DataFrame({"n": range(100), "day": pandas.Timestamp("2026-08-25")})
    assert kept(frame)["data"] == [[n, "2026-08-25T00:00:00"] for n in range(100)]
    some = Copier(bytes, most_values=201).copy(frame)
    assert (len(some["data"]), some["rows_not_recorded"]) == (25, 75)


USERS = pandas.DataFrame({"user": ["annabel"], "password": ["letmein"]})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "frame",
    [
        USERS.set_axis(["2024", "Password (plain)"], axis=1),
        USERS.set_axis([0, "Reset token"], axis=1),
        USERS.set_axis(pandas.MultiIndex.from_tuples([("a", "user"), ("a", "password")]), axis=1),
        USERS.assign(password=[b"letmein"]),
        USERS.set_index("password"),
        USERS.set_index("user").T,
        USERS.set_index("user").password,
        pandas.concat([USERS, USERS], axis=1),
    ],
)
def test_a_data_frame_of_any_shape_is_masked_by_its_labels(frame):
    shown = json.dumps(kept(frame))
    assert "letmein" not in shown and "annabel" in shown


def test_a_header_that_could_be_a_pair_still_masks_what_looks_like_a_secret():
    assert kept([["customer", "password"], ["al", SECRET]])[1] == ["al", "[masked:password]"]
    assert SECRET not in kept(f"password,sha256\n{SECRET},x")


_HEAD = "<table><tr><th>team</th><th>user</th><th>password</th></tr>"
_SETTINGS = pandas.DataFrame({"name": ["HOST", "DB_PASSWORD"], "value": ["annabel", SECRET]})


@pytest.mark.parametrize(
    "page",
    [
        _SETTINGS.to_html(),
        json.dumps({"text/html": _SETTINGS.to_html().splitlines(True)}),
        f"{_HEAD}<tr><td>a</td><td>annabel</td><td><!-- -->{SECRET}</td>",
        "<table><tr><th>User</th><td>annabel</td></tr><tr><th>Password</th><td>sunshine</td></tr>",
        pandas.DataFrame({"user": ["bob", "annabel"], "password": ["0ther-one", SECRET]}).T.to_html(),
        f"<table><tr><td>User</td><td>annabel</td><tr><td>Password:&nbsp;</td><td>{SECRET}</td><td>Copy</td>",
        f"{_HEAD}<tr><td><table><tr><td>a</td><td>b</td></tr></table></td><td>annabel</td><td>{SECRET}</td>",
        f'{_HEAD}<tr><td rowspan="2">a</td><td>bob</td><td></td></tr><tr><td>annabel</td><td>{SECRET}</td>',
        f"{_HEAD}<tr><td colspan=2>annabel</td><td>\n  {SECRET}\n</td></table>login failed for {SECRET}",
        f"<table><tr><td colspan=3>A<tr><td>id<td>user<td>password<tr><td>1<td>annabel<td>ab<b>{SECRET}</b>",
        f'{_HEAD}<tr><td>a</td><td>annabel</td><td>"{SECRET}"',
    ],
)
def test_html_as_it_is_really_laid_out(page):
    beside = json.dumps({"page": page, "rows": [["id", "password"], [1, "s3cond"]]})
    for shown in (kept(page), json.dumps(json.loads(kept(beside))), kept(f"Got {json.dumps(page)}")):
        assert SECRET not in shown and "s3cond" not in shown and "sunshine" not in shown
        assert "annabel" in shown


@pytest.mark.parametrize(
    "printed",
    [
        repr([("count(*)", "user", "password"), (1,), (1, "annabel", SECRET)]),
        repr({"columns": ["id", "user", "password"], "count": 1, "rows": [(1, "annabel", SECRET)]}),
        repr([(b"user", b"annabel"), (b"x-api-key", SECRET.encode())]),
        f"[('id', 'user', 'password'), (1, 'annabel', '{SECRET}",
    ],
)
def test_rows_as_they_are_really_printed(printed):
    for shown in (kept(printed), *json.loads(kept(json.dumps({"out": printed, "z": "annabel"}))).values()):
        assert SECRET not in shown and "annabel" in shown
