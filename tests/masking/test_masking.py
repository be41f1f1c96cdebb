import base64
import json
import re
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import pytest
from helpers import API_KEY, only_call, stored_bytes
from hypothesis import given
from hypothesis import strategies as st

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.masking import Masker, Rules, envelope_data
from arcaeon_instrument._internal.masking.text import Budget, Marks

BODY = "Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4zAb3dEf6h"
SECRET = "tr0ub4dor-x9"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0." + BODY
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END RSA PRIVATE KEY-----"
PREFIXES = """sk- sk-proj- sk-ant-api03- sk_live_ rk_test_ whsec_ ghp_ github_pat_ glpat- xoxb- AIza ya29.
    hf_ gsk_ npm_ xai- lsv2_pt_"""
NAMES = """password db_password PGPASSWORD newPassword passwd db_pwd DB_PASS secret client_secret api_key
    apiKey X-API-Key APIKey api_keys token access_token refreshToken GITHUB_TOKEN aws_secret_access_key
    private_key Authorization Cookie Set-Cookie credentials cvv passphrase secret_key_base password2"""
SHAPES = [
    *(prefix + BODY for prefix in PREFIXES.split()),
    JWT,
    PEM,
    PEM[:70],
    f"Bearer {BODY}",
    "AKIA" + "IOSFODNN7EXAMPLE",
]
CARDS = [
    "4111111111111111",
    "4242 4242 4242 4242",
    "5555-5555-5555-4444",
    "3782 822463 10005",
    "6011111111111117",
]


def kept(value, rules=()):
    return json.loads(envelope_data({"value": value}, Masker(Rules(rules)), content=True))["value"]


def nested_json(value, levels):
    for _ in range(levels):
        value = json.dumps({"body": value})
    return value


SURROUNDINGS = [
    lambda text: text,
    lambda text: f"failed with {text}, try again",
    lambda text: {"a": [{"b": text}]},
    lambda text: {text: 1},
    lambda text: nested_json(f"line\n{text}", 2),
    lambda text: text.encode(),
    lambda text: ValueError(text),
    lambda text: "word " * 3000 + text,
]


@pytest.mark.parametrize("secret", SHAPES + CARDS, ids=lambda secret: secret[:14])
def test_shapes_are_masked_wherever_they_stand(secret):
    telling = BODY[:20] if BODY[:20] in secret else secret[-9:]
    for surround in SURROUNDINGS:
        shown = json.dumps(kept(surround(secret)))
        assert telling not in shown and "[masked:" in shown, shown[-200:]


@pytest.mark.parametrize("name", NAMES.split())
def test_names_are_masked_in_structures_and_in_text(name):
    Pair = namedtuple("Pair", "name value")
    for value in (
        {name: SECRET},
        {name: [SECRET]},
        [(name, SECRET)],
        [Pair(name, SECRET)],
        ["run", f"--{name}", SECRET],
        *(nested_json({name: SECRET}, levels) for levels in (1, 2, 3)),
        nested_json({name: {"inner": ["}", SECRET]}}, 2),
        json.dumps({name: f'a "quoted" {SECRET}'}),
        json.dumps({name: SECRET}, indent=2)[:-3],
        json.dumps([{"name": name, "value": SECRET}]),
        json.dumps({"value": SECRET, "type": "text", "name": name}),
        json.dumps({"body": json.dumps([{"value": SECRET, "name": name}])}),
        '{"' + "".join(f"\\u{ord(letter):04x}" for letter in name) + f'": "{SECRET}"}}',
        repr({name: SECRET}),
        repr([(name, SECRET)]),
        f"Config({name}='{SECRET}')",
        f"A=1\n{name}={SECRET}\nB=2",
        f"{name}: {SECRET}",
        f'{name} = "{SECRET}"',
        f"https://example.com/?a=1&{name}={SECRET}&b=2",
        f"run --{name} {SECRET} now",
        f"<{name}>{SECRET}</{name}>",
        f'<ns:{name} Type="text">{SECRET}</ns:{name}>',
        f'<add key="{name}" value="{SECRET}"/>',
        f"env:\n  - name: {name}\n    value: {SECRET}\n",
        f"{name}: |\n  first\n  {SECRET}\nnext: 1",
        f"**{name}:** {SECRET}",
        f"{name}=ab<{SECRET}",
        f"Server=db;{name}=my {SECRET};",
        {"ParameterKey": name, "ParameterValue": SECRET},
        json.dumps({"Name": name, "Value": SECRET}, separators=(",", ":")),
        json.dumps({"card": "x" * 300 + f" {name}={SECRET}"}),
        f"Server=db;{name}={SECRET};Pooling=true",
    ):
        assert SECRET not in json.dumps(kept(value)), value


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://app:s3cr@t@db:5432/shop", "postgres://app:[masked:password]@db:5432/shop"),
        ("redis://:a/b#c@cache/0", "redis://:[masked:password]@cache/0"),
        ("curl -u me:hunter2 https://example.com", "curl -u me:[masked:password] https://example.com"),
        ("mysql -u root -pHunter2 shop", "mysql -u root -p[masked:password] shop"),
        ("sent Basic dXNlcjpwYXNzd29yZA== twice", "sent Basic [masked:password] twice"),
        ("Cookie: a=1; sid=xyz\nHost: h", "Cookie: [masked:secret]\nHost: h"),
        ("Secret Access Key: abc123 (old)", "Secret Access Key: [masked:secret] (old)"),
        ("password: 'never closed\nnext line", "password: '[masked:password] closed\nnext line"),
        (["curl", "-u", "bob:hunter22"], ["curl", "-u", "bob:[masked:password]"]),
        (["/usr/bin/mysql", "-pHunter22"], ["/usr/bin/mysql", "-p[masked:password]"]),
        (
            "Command '['curl', '-u', 'bob:hunter22']' failed",
            "Command '['curl', '-u', 'bob:[masked:password]']' failed",
        ),
        ("sshpass -p hunter22 ssh h", "sshpass -p [masked:password] ssh h"),
        ("docker login -u bob -p hunter22", "docker login -u bob -p [masked:password]"),
        ("redis-cli -h h -a hunter22", "redis-cli -h h -a [masked:password]"),
        ("CREATE USER u IDENTIFIED BY 'a b'", "CREATE USER u IDENTIFIED BY '[masked:password]'"),
        ("bob:hunter22@tcp(db)/shop", "bob:[masked:password]@tcp(db)/shop"),
        ("ENV DB_TOKEN hunter22", "ENV DB_TOKEN [masked:token]"),
        ("login bob password hunter22", "login bob password [masked:password]"),
        ('password = """hunter22"""', 'password = """[masked:password]"""'),
        ('[["Cookie", "a=b"]]', '[["Cookie", "[masked:secret]"]]'),
        ("card 4242424242424242-12/28", "card [masked:card]-12/28"),
        (
            {"PASSWORD_DB": "hunter22", "api_key_id": "hunter23"},
            {"PASSWORD_DB": "[masked:secret]", "api_key_id": "hunter23"},
        ),
        ("TOKEN=abc123 python run.py", "TOKEN=[masked:token] python run.py"),
        ("set the API key to hunter22", "set the API key to [masked:secret]"),
        ("my password is hunter22.", "my password is [masked:password]."),
        ("ALTER USER u PASSWORD 'a b'", "ALTER USER u PASSWORD '[masked:password]'"),
        ("db:\n  password: correct horse\n  port: 1", "db:\n  password: [masked:password]\n  port: 1"),
        ('{"cvv": 123, "n": 4111111111111111}', '{"cvv": "[masked:secret]", "n": "[masked:card]"}'),
        (f"https://example.com/f?sv=1&sig={BODY}", "https://example.com/f?sv=1&sig=[masked:secret]"),
    ],
)
def test_only_the_secret_is_masked(text, shown):
    assert kept(text) == shown


@pytest.mark.parametrize(
    "value",
    [
        {
            "max_tokens": 4096,
            "tokens": 12,
            "token_count": 3,
            "next_page_token": "CAESBgoEMTIz",
            "token_type": "x",
        },
        {
            "key": "PROJ-12",
            "primary_key": "id",
            "idempotency_key": BODY,
            "public_key": BODY,
            "keyword": "tax",
        },
        {"author": "Ann", "passenger": "Bo", "secret_name": "db", "password": None, "has_password": True},
        {"session_id": "s-1", "shipping": "air", "pin": 13, "pass": 12, "card": "birthday", "PWD": "/home/a"},
        {"order_id": "4111111111111111", "orderNumber": 4111111111111111, "at_ms": 1767225600000},
        "order #4111111111111111, 4111111111111112, 0.4111111111111111 and 112-3456789-1234567",
        "550e8400-e29b-41d4-a716-446655440000 41111111-1111-1111-8111-111111111111",
        "sha256:" + "9f86d081884c7d659a2feaa0c55ad015" * 2,
        "task-management-system-overview and sk-learn-is-a-library-for-ml",
        "The bearer of this note has basic knowledge. Invalid token: it has expired. The password is wrong.",
        "https://example.com:8080/a@b?max_tokens=5&page=2 mailto:ann@example.com git@example.com:a/b.git",
        '{"max_tokens":  5,\n "fields": ["password", "email"]}',
        ["password", "email"],
        '{"value":  1.50, "name": "max_tokens", "html": "\\u003cb"}',
        "Reset your password 'now\nand it's done",
        'input("Password: ")\nprint("ok")',
        "--- PASS: TestRefund (0.01s)\nmysql -h db -port 3306",
        {"token": "USDC", "authorization": "approved", "card_authorization": {"amount": 5}},
    ],
    ids=lambda value: str(value)[:30],
)
def test_ordinary_values_stay_as_they_are(value):
    assert kept(value) == value


def test_secrets_in_binary_are_masked_before_base64():
    shown = kept(b"\xff\x00" + API_KEY.encode())
    assert base64.b64decode(shown["base64"]) == b"\xff\x00[masked:api_key]"
    shown = kept(b"\xffpassword=hunter22\x00\x01data")
    assert base64.b64decode(shown["base64"]) == b"\xffpassword=[masked:password]\x00\x01data"


@given(
    st.lists(
        st.sampled_from(
            [*"\"'\\=: \n{}[](),@/-é", "password", "token", "://", "Bearer ", "basic ", "abcd1234"]
        ),
        max_size=30,
    )
)
def test_any_text_can_be_masked_and_a_key_in_it_never_survives(pieces):
    assert API_KEY[8:] not in json.dumps(kept("".join(pieces) + " " + API_KEY))


def test_a_secret_argument_is_masked_where_the_error_quotes_it(store, recorder):
    @dataclass
    class Login:
        user: str
        password: str

    @record_tool(recorder=recorder)
    def log_in(note, login):
        raise PermissionError(f"{login.password!r} is wrong for {login.user}")

    with pytest.raises(PermissionError, match=SECRET), context(subject=API_KEY):
        log_in(f"using {SECRET}", Login("ann", SECRET))
    assert only_call(store)["error"] == "PermissionError: '[masked:password]' is wrong for ann"
    assert SECRET.encode() not in stored_bytes(store) and API_KEY.encode() not in stored_bytes(store)


def test_users_add_names_patterns_and_functions():
    rules = ["date_of_birth", re.compile(r"\d{3}-\d\d-\d{4}"), lambda text: text.replace("Ann", "A.")]
    value = {
        "patientDateOfBirth": "1 May",
        "note": 'Ann, 078-05-1120, {"date_of_birth": "2 May"}',
        "token": "abc",
    }
    assert kept(value, rules) == {
        "patientDateOfBirth": "[masked:custom]",
        "note": 'A., [masked:custom], {"date_of_birth": "[masked:custom]"}',
        "token": "[masked:token]",
    }


def test_a_name_of_the_user_counts_even_if_it_is_a_common_word():
    assert (
        kept("author=Ann7 sort_keys=b", ["author", "keys"])
        == "author=[masked:custom] sort_keys=[masked:custom]"
    )


def test_one_secret_in_a_long_list_of_records_is_masked():
    rows = [{"id": n, "tags": ["a"]} for n in range(2000)]
    rows[1500]["tags"] = [{"password": SECRET}]
    assert json.dumps(kept(rows)) == json.dumps(rows).replace(SECRET, "[masked:password]")


def test_a_rule_that_raises_masks_everything_that_it_was_given():
    assert kept("private", [lambda text: 1 / 0]) == "[masked:custom]"


def test_a_pattern_given_as_text_is_refused():
    with pytest.raises(ValueError, match=r"re\.compile"):
        Recorder("billing", redact=[r"\d{3}"])


@given(
    st.dictionaries(
        st.sampled_from(["a", "token", "note"]), st.sampled_from([*SHAPES, *CARDS, "x", 7, None])
    ),
    st.sampled_from('\0\x1f\n"a'),
)
def test_the_short_way_for_small_values_masks_what_the_long_way_does(value, lead):
    value = {key: lead + each if isinstance(each, str) else each for key, each in value.items()}
    assert kept(value) == kept([value])[0]


def test_a_key_that_is_all_hex_digits_is_no_hash():
    assert kept("fc-" + "0123456789abcdef" * 2) == "[masked:api_key]"


@pytest.mark.parametrize("secret", [*CARDS, API_KEY, JWT, f"password={SECRET}"])
@pytest.mark.parametrize("filler", ["12 34 5", "plain words", "héllo\nwörld"])
def test_one_secret_among_many_texts_is_masked_and_nothing_else(secret, filler):
    rows = [{"note": f"{filler} {n}", "tags": [n, filler]} for n in range(300)]
    rows[200]["tags"][1] = secret
    shown = kept(rows)
    assert "[masked:" in shown[200]["tags"][1]
    shown[200]["tags"][1] = secret
    assert shown == rows


@pytest.mark.parametrize(
    "marks",
    [{"words": [b"pass", b"ss"], "exact": [b"AKIA", b"\x1b"]}, {"exact": [rb"[2-6][0-9]{2}"], "width": 3}],
)
def test_marks_are_found_alike_before_and_after_they_are_compiled(marks):
    search, text = Marks(**marks), b"PassSs akia AKIA\x1b\x1b 1234567 \xff\0pass"
    before = search.places_in(text, Budget())
    search.places_in(b" " * 20_000_000, Budget())
    assert before and search.places_in(text, Budget()) == before


def test_a_short_process_masks_without_loading_hyperscan():
    script = f"""import sys
from arcaeon_instrument._internal.masking import BUILT_IN, Masker
print(Masker(BUILT_IN).text("{API_KEY} {CARDS[0]}"), "hyperscan" in sys.modules)
Masker(BUILT_IN).text("word " * 100_000)
print("hyperscan" in sys.modules)"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.split() == ["[masked:api_key]", "[masked:card]", "False", "True"]
