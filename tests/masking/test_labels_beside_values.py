"""Secrets whose label is not their key, that colour codes hide, or that a call repeats."""

import base64
import json
import pprint
import random
import re
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from helpers import kept, only_call

from arcaeon_instrument import record_tool
from arcaeon_instrument._internal.masking.shapes import KEY_FORMS, key_pattern

SECRET, OTHER = "Zq7vT2mXk9Lp4Rw8", "0ld-Pa55phr4se"
KEY_ID, KEY_SECRET = "AKIA" + "Q3EGRZ7XN4LM2PWB", "wJa/rXUt" + SECRET * 2


def as_tools_show_it(text):
    """Yield a text as it stands, inside JSON and a repr, with line numbers, and in colour."""
    yield text
    yield json.dumps({"stdout": text})
    yield "Result: " + repr({"output": text})
    yield "".join(f"{n:6}\t{line}" for n, line in enumerate(text.splitlines(True), 1))
    coloured = re.sub(r"\w{1,5}", lambda word: f"\x1b[01;31m\x1b[K{word[0]}\x1b[m", text)
    yield coloured
    yield json.dumps({"stdout": coloured})


@pytest.mark.parametrize(
    "text",
    [
        "await page.getByRole('textbox', { name: 'Password' }).fill('@');",
        'page.get_by_label("Password", exact=True).fill("@")',
        "await page.fill('#password', '@');",
        """await page.locator('input[name="password"]').pressSequentially('@');""",
        'driver.find_element(By.ID, "password").send_keys("@")',
        "document.querySelector('#password').value = '@'",
        '- textbox "User" [ref=e4]: ann\n- textbox "Password" [active] [ref=e5]: @\n- button "Log in"',
        '- textbox "Enter your API key": @',
        '- textbox "Password" [ref=e5]:\n  - /placeholder: Yours\n  - text: @',
        'uid=1_5 textbox "Password" focusable value="@"',
        '<input value="@" class="wide" type="password"><input value="ann" type="text">',
        '  ~ password = "%" -> "@"',
        '  ~ password = (sensitive value) -> "@"',
        "password changed from % to @",
        "password: [-%-]{+@+}",
        "apiVersion: v1\ndata:\n  URL: @\n  b.conf: %\nkind: Secret\nmetadata:\n  name: db\n",
        "kind: Secret\nstringData:\n  url: '@'\n---\nkind: ConfigMap\ndata:\n  url: db1234x\n",
        'variable "admin" {\n  default   = "@"\n  sensitive = true\n}',
        "Name  : DB_PASSWORD\nValue : @\n\nName  : HOST\nValue : db1234x\n",
        "<property><name>db.password</name>\n<value>@</value></property>",
        "define( 'DB_PASSWORD', '@' );",
        "db.example.com:5432:shop:bob:@\n",
        "requirepass @\n",
        "sendemail.smtppass=@\n",
        "CREATE TABLE u (\n  `n` decimal(5,2),\n  `password` text\n);\nINSERT INTO u VALUES (1,'@'),(2,'%');",
        "password:\n  @\nhost: db1234x",
        "SSHPASS=@ AZURE_DEVOPS_EXT_PAT=@",
        "machine example.com login bob password @",
        'api_key: str = "@"',
        "TOKEN := @",
        "openssl enc -passin pass:@ -in a",
        'requests.get(url, auth=("bob", "@"))',
        '* Added cookie sid="@" for domain example.com\n< Set-Cookie: sid=@; Path=/',
        "Login with @ failed.\nDB_PASSWORD=@",
        "> Authorization: Bearer @\n< {'error': 'unknown @'}",
    ],
)
def test_only_the_secret_goes_however_a_tool_shows_it(text):
    filled = text.replace("@", SECRET).replace("%", OTHER)
    assert re.sub(r"\[masked:\w+\]", "@", kept(filled)) in (
        text.replace("%", "@"),
        text.replace("sid=@;", "@;").replace("Bearer @", "@"),
    )
    for shown in as_tools_show_it(filled):
        plain = re.sub(r"(\x1b|\\u001b)\[[0-9;]*[mK]", "", kept(shown))
        assert SECRET[4:12] not in plain and OTHER[4:12] not in plain, shown


@pytest.mark.parametrize(
    "record",
    [
        {"Parameter": {"Name": "/prod/db", "Type": "SecureString", "Value": SECRET, "Version": 3}},
        [
            {"Value": "db1234x", "Type": "String"},
            {"Value": SECRET, "Type": "SecureString"},
            {"Value": "db1234x"},
        ],
        {
            "admin": {"sensitive": True, "type": "string", "value": SECRET},
            "host": {"sensitive": False, "value": "db1234x"},
        },
        {"data": {"url": SECRET, "b": OTHER}, "kind": "Secret", "metadata": {"name": "db1234x"}},
        {"selector": "input[name='password']", "value": SECRET},
        {"element": "Password input field", "ref": "e5", "text": SECRET},
        {
            "fields": [
                {"name": "User", "value": "db1234x"},
                {"name": "Password", "type": "textbox", "value": SECRET},
            ]
        },
        {"field": "password", "old": OTHER, "new": SECRET},
        {"field": "api_key", "oldValue": OTHER, "newValue": SECRET},
        {"id": KEY_ID, "value": KEY_SECRET},
        [KEY_ID, KEY_SECRET],
    ],
    ids=lambda record: str(record)[:40],
)
def test_a_field_labels_its_neighbour_in_any_format(record):
    formats = (
        lambda value: value,
        json.dumps,
        repr,
        yaml.safe_dump,
        lambda value: json.dumps(value, indent=2),
    )
    for shown in (*(write(record) for write in formats), pprint.pformat(record, width=30)):
        result = str(kept(shown))
        assert SECRET not in result and OTHER not in result, shown
        assert result.count("db1234x") == str(record).count("db1234x"), shown


@pytest.mark.parametrize(
    "state",
    [
        {"type": "random_password", "instances": [{"attributes": {"result": SECRET, "id": "none"}}]},
        {"values": {"content": SECRET, "id": "none"}, "sensitive_values": {"content": True}},
        {"after": {"list": ["none", SECRET]}, "after_sensitive": {"list": [False, True]}},
    ],
)
def test_what_terraform_marks_as_sensitive_is_masked(state):
    expected = json.dumps(state).replace(SECRET, "[masked:secret]")
    assert json.dumps(kept(state)) == kept(json.dumps(state)) == expected


def test_the_secret_half_of_a_key_pair_is_masked_and_a_commit_beside_it_is_not():
    commit = "9f86d081884c7d659a2f" * 2
    assert kept(f"{KEY_ID},{KEY_SECRET},{commit}") == f"[masked:api_key],[masked:secret],{commit}"


ROWS = [(1, "alice", SECRET), (2, "bob", "letmein")]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, name, password FROM users",
        "select u.id, coalesce(u.name, 'x, y'), u.\"password\" as p\nfrom users u",
        "SELECT id, name, p FROM (SELECT id, name, passwd p FROM users)",
        "SELECT *, db_pass FROM users",
        "UPDATE users SET seen = 1 RETURNING id, name, password",
        "sqlite3 shop.db 'SELECT id, name, password FROM users'",
    ],
)
@pytest.mark.parametrize(
    "result",
    [
        ROWS,
        str(ROWS),
        json.dumps(ROWS),
        {"rows": ROWS},
        "\n".join(map(str, ROWS)),
        "\n".join("|".join(map(str, row)) for row in ROWS),
        "\n".join(",".join(map(str, row)) for row in ROWS),
    ],
    ids=lambda result: str(result)[:12],
)
def test_the_columns_of_the_query_label_its_result(store, recorder, query, result):
    record_tool(lambda query: result, recorder=recorder)(query)
    call = only_call(store)
    assert call["arguments"] == {"query": query}
    assert re.findall(rf"alice|bob|letmein|{SECRET}", str(call["result"])) == ["alice", "bob"]


@pytest.mark.parametrize(
    ("query", "result", "shown"),
    [
        ("SELECT password FROM u", "[('letmein',), (None,)]", "[('[masked:password]',), (None,)]"),
        ("SELECT password AS p FROM u", [{"p": "letmein"}], [{"p": "[masked:password]"}]),
        ("SELECT id, password p FROM u", "[{'id': 1, 'p': 'abc'}]", "[{'id': 1, 'p': '[masked:password]'}]"),
        ("SELECT id, password p FROM u", "id,p\n1,letmein", "id,p\n1,[masked:password]"),
        ("SELECT name, cvv FROM cards", "[('ann', 123)]", "[('ann', [masked:secret])]"),
        ("SELECT password FROM u", SECRET, "[masked:password]"),
        ("SELECT name, count(password) FROM u", "[('ann', 1234)]", None),
        ("SELECT id, name FROM u WHERE password IS NULL", "[(1, 'annabel7')]", None),
        ("SELECT id, password FROM u", "Error: no such table, or no access", None),
    ],
)
def test_only_the_selected_secrets_are_masked(store, recorder, query, result, shown):
    record_tool(lambda query: result, recorder=recorder)(query)
    assert only_call(store)["result"] == (shown or result)


def test_what_was_typed_into_a_password_field_is_masked_where_the_result_repeats_it(store, recorder):
    record_tool(lambda **_: f"Typed {SECRET} into e5", recorder=recorder)(element="Password", text=SECRET)
    call = only_call(store)
    assert (call["arguments"]["text"], call["result"]) == (
        "[masked:password]",
        "Typed [masked:password] into e5",
    )


def test_a_private_key_is_masked_in_every_wrapping():
    body = base64.encodebytes(random.Random(1).randbytes(200)).decode()
    pem = "-----BEGIN {0}-----\n{1}-----END {0}-----\n".format("EC PRIVATE KEY", body)
    wrappings = [
        *as_tools_show_it(pem),
        pem.replace("\n", "\r\n"),
        pem.replace("\n", " "),
        "key: |\n  " + pem.replace("\n", "\n  "),
        "@@ -0,0 +1,6 @@\n+" + pem.replace("\n", "\n+"),
        " +\n".join(f'  "{line}\\n"' for line in pem.splitlines()),
    ]
    for shown in wrappings:
        assert not any(line[:12] in kept(shown) for line in body.split()), shown
    assert kept(base64.b64encode(pem.encode()).decode()) == "[masked:private_key]"


def test_a_key_of_each_form_in_the_table_is_masked_alone():
    rng = random.Random(1)
    for prefix in KEY_FORMS:
        form = key_pattern(prefix)
        samples = (
            prefix + "".join(rng.choices(alphabet, k=length)).encode()
            for alphabet in (string.ascii_letters + string.digits, "0123456789abcdef", "ABCDEFGH234567")
            for length in (*range(24, 200), *range(12, 24))
        )
        key = next(sample for sample in samples if form.fullmatch(sample))
        assert kept(f"It gave me {key.decode()}.") == "It gave me [masked:api_key]."


def test_threads_can_mask_at_the_same_time():
    text = f"the key of this token has password={SECRET}\n" * 300
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(kept, [text] * 32)) == {text.replace(SECRET, "[masked:password]")}
