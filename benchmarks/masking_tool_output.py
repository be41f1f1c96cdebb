"""The real output of real tools and file formats, with made-up secrets planted in it.

Each source is given a fresh secret, and returns what an agent's tool would: a result, or a pair of
arguments and a result. The tools only ever talk to the servers that this module starts on loopback.
The rules were tuned on `TUNED`. `HELD_OUT` was first run afterwards; `docs/secrets.md` gives that result.
"""

import base64
import configparser
import csv
import dataclasses
import difflib
import html
import io
import json
import os
import plistlib
import pprint
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

sys.path.append(str(Path(__file__).parent.parent / "tests"))


class Call(NamedTuple):
    arguments: dict[str, Any]
    result: Any
    secret: str | None = None  # This is set if the tool made the secret, or encoded the planted one.


class _Service(BaseHTTPRequestHandler):
    """Stands in for a web application and for AWS. It answers with whatever `Lab.reply` holds."""

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers, body = self.server.reply
        self.send_response(200)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


class Lab:
    """A scratch home folder, a web server, and a database and a browser that start when first needed."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Service))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        stack.callback(self._server.shutdown)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._database = self._page = None
        self.reply("ok")

    def reply(self, body: Any, **headers: str) -> None:
        self._server.reply = (headers, body if isinstance(body, str) else json.dumps(body))

    def run(self, script: str, secret: str = "", **files: str) -> str:
        """Run a script in an empty folder with these files, and with the secret in `$S`."""
        shutil.rmtree(home := self.folder / "home", ignore_errors=True)
        home.mkdir()
        for name, text in files.items():
            (home / name.replace("_", ".")).write_text(text)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "S": secret,
            "URL": self.url,
            "PYTHON": sys.executable,
            "CHECKPOINT_DISABLE": "1",
            "npm_config_update_notifier": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "GIT_CEILING_DIRECTORIES": str(self.folder),
            **{name: os.environ[name] for name in ("PYENV_ROOT",) if name in os.environ},
        }
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        )
        return done.stdout.decode(errors="replace")

    def aws(self, command: str, answer: Any) -> str:
        self.reply(answer)
        return self.run(f'AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b aws --endpoint-url "$URL" {command}')

    def psql(self, command: str, secret: str) -> str:
        import psycopg
        from databases import Server

        if self._database is None:
            self._database = Server().start()
            self._stack.callback(shutil.rmtree, self._database.folder)
            self._stack.callback(self._database.kill)
        with psycopg.connect(url := self._database.url()) as connection:
            connection.execute(
                "DROP TABLE IF EXISTS users; CREATE TABLE users (id int, name text, password text)"
            )
            connection.cursor().executemany("INSERT INTO users VALUES (%s, %s, %s)", _rows(secret)[1:])
        return self.run(command.replace("$DB", url))

    def login_page(self, secret: str) -> Any:
        from playwright.sync_api import sync_playwright

        if self._page is None:
            playwright = self._stack.enter_context(sync_playwright())
            offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
            self._stack.callback(browser.close)
            self._page = browser.new_page()
        field = f'<input id="p" value="{html.escape(secret)}" type="password">'
        self._page.set_content(f'<label>User <input value="alice"></label><label>Password {field}</label>')
        return self._page


@contextmanager
def open_lab(folder: Path) -> Iterator[Lab]:
    with ExitStack() as stack:
        yield Lab(folder, stack)


def _rows(secret: str) -> list[list[Any]]:
    return [["id", "name", "password"], [1, "alice", secret], [2, "bob", secret[::-1]]]


def _settings(secret: str) -> dict[str, Any]:
    return {"database": {"host": "db.internal", "user": "shop", "password": secret, "port": 5432}}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _written(write: Callable[[io.StringIO], object]) -> str:
    write(file := io.StringIO())
    return file.getvalue()


def _ini(secret: str) -> str:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_dict(_settings(secret))
    return _written(parser.write)


def _xml(secret: str) -> str:
    server = ElementTree.Element("server")
    for name, value in _settings(secret)["database"].items():
        ElementTree.SubElement(server, name).text = str(value)
    return ElementTree.tostring(server, encoding="unicode")


def _yaml(value: Any, **options: Any) -> str:
    import yaml

    return yaml.safe_dump(value, **options)


def _frame(secret: str) -> Any:
    import pandas

    return pandas.DataFrame(_rows(secret)[1:], columns=_rows(secret)[0])


def _tabulated(secret: str, style: str) -> str:
    from tabulate import tabulate

    return tabulate(_rows(secret), "firstrow", style)


def _rich(secret: str, *, as_table: bool) -> str:
    from rich.console import Console
    from rich.table import Table

    table = Table(*_rows(secret)[0])
    for row in _rows(secret)[1:]:
        table.add_row(*map(str, row))
    shown = table if as_table else _settings(secret)
    return _written(lambda file: Console(file=file, force_terminal=True, width=120).print(shown))


def _selected(query: str, secret: str, show: Callable[[Any], Any]) -> Call:
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE users (id, name, password)")
        database.executemany("INSERT INTO users VALUES (?, ?, ?)", _rows(secret)[1:])
        return Call({"query": query}, show(database.execute(query).fetchall()))


def _sqlite(lab: Lab, secret: str, command: str) -> Call:
    table = _written(lambda file: csv.writer(file).writerows(_rows(secret)))
    return Call(
        {"command": command}, lab.run(f"sqlite3 db '.import --csv u.csv users'; {command}", u_csv=table)
    )


def _private_key(text: str) -> Call:
    return Call({}, text, max(text.splitlines()[2:-1], key=len)[-30:])


def _cookie(lab: Lab, secret: str, script: str) -> Call:
    lab.reply("ok", **{"Set-Cookie": f"sid={quote(secret, safe='')}; Path=/; HttpOnly"})
    return Call({}, lab.run(script), quote(secret, safe=""))


def _kubectl(lab: Lab, secret: str, output: str) -> Call:
    create = 'create secret generic db --from-literal=url="$S" --dry-run=client'
    script = f'kubectl --server "$URL" {create} -o {output}'
    return Call({}, lab.run(script, secret), _base64(secret))


def _terraform(lab: Lab, secret: str, script: str) -> str:
    source = f"""resource "terraform_data" "db" {{ input = {{ password = "{secret}" }} }}
        output "admin" {{\n value = "{secret}"\n sensitive = true\n }}"""
    return lab.run(f"terraform apply -auto-approve >/dev/null; {script}", main_tf=source)


def _git(lab: Lab, secret: str, script: str) -> str:
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm settings"
    before = _yaml(_settings(secret[::-1]))
    setup = f"git init -q 2>/dev/null; git add app.yml; {commit}; cp new.yml app.yml"
    return lab.run(f"{setup}; {script}", app_yml=before, new_yml=_yaml(_settings(secret)))


def _parameter(secret: str) -> dict[str, Any]:
    return {"Parameter": {"Name": "/prod/db", "Type": "SecureString", "Value": secret, "Version": 3}}


def _mail(secret: str) -> str:
    message = EmailMessage()
    message["Subject"] = "Your account"
    message.set_content(f"Hello,\n\nUsername: alice\nTemporary password: {secret}\n\nPlease change it.")
    return message.as_string()


def _env_file(secret: str) -> str:
    return f"DB_HOST=db\nDB_PASSWORD={secret}\nDEBUG=1\n"


def _url(secret: str) -> str:
    return f"postgresql://shop:{quote(secret, safe='')}@db.internal/shop"


Login = dataclasses.make_dataclass("Login", ["user", "password"])
Source = Callable[[Lab, str], Any]
_QUERY = "SELECT id, name, password FROM users"
_PYTHON_FAILURE = (
    "import os, subprocess; subprocess.run(['false', '--password', os.environ['S']], check=True)"
)

TUNED: dict[str, Source] = {
    "env": lambda lab, s: lab.run('env -i A=1 SMTP_PASSWORD="$S" B=2 env', s),
    "bash -x": lambda lab, s: lab.run('set -x; true --user shop --password "$S"', s),
    "grep --color": lambda lab, s: lab.run("grep --color=always -rn PASSWORD .", a_env=_env_file(s)),
    "jq -C": lambda lab, s: lab.run("jq -C . a.json", a_json=json.dumps(_settings(s))),
    "git diff --color": lambda lab, s: _git(lab, s, "git diff --color"),
    "git remote -v": lambda lab, s: Call(
        {}, _git(lab, s, f"git remote add o {_url(s)}; git remote -v"), quote(s, safe="")
    ),
    "cat -n": lambda lab, s: lab.run("cat -n a.ini", a_ini=_ini(s)),
    "curl -v, cookies": lambda lab, s: _cookie(lab, s, 'curl -sv -c jar "$URL" "$URL"'),
    "curl -v, basic": lambda lab, s: Call(
        {}, lab.run('curl -sv -u "shop:$S" "$URL"', s), _base64(f"shop:{s}")
    ),
    "openssl genpkey": lambda lab, s: _private_key(lab.run("openssl genpkey -quiet -algorithm RSA")),
    "sqlite3": lambda lab, s: _sqlite(lab, s, f"sqlite3 db '{_QUERY}'"),
    "sqlite3 -box": lambda lab, s: _sqlite(lab, s, "sqlite3 -box db 'SELECT * FROM users'"),
    "psql": lambda lab, s: lab.psql("psql $DB -c 'TABLE users'", s),
    "pg_dump": lambda lab, s: lab.psql("pg_dump $DB", s),
    "LangChain's SQL tool (str of rows)": lambda lab, s: _selected(
        "SELECT name, password AS p FROM users", s, str
    ),
    "kubectl, YAML": lambda lab, s: _kubectl(lab, s, "yaml"),
    "terraform output -json": lambda lab, s: _terraform(lab, s, "terraform output -json"),
    "terraform plan": lambda lab, s: _terraform(
        lab, s, "sed -i 's/password = \"/&9x/' main.tf; terraform plan"
    ),
    "aws ssm, JSON": lambda lab, s: lab.aws("ssm get-parameter --name /prod/db", _parameter(s)),
    "aws ssm, table": lambda lab, s: lab.aws(
        "ssm get-parameter --name /prod/db --output table", _parameter(s)
    ),
    "npm config": lambda lab, s: lab.run('npm config set //npm.example.com/:_authToken "$S"; cat .npmrc', s),
    "node console.log": lambda lab, s: lab.run(
        "node -p 'require(\"./a.json\")'", a_json=json.dumps(_settings(s))
    ),
    "Python traceback": lambda lab, s: lab.run(f'"$PYTHON" -c {shlex.quote(_PYTHON_FAILURE)}', s),
    "Playwright snapshot": lambda lab, s: lab.login_page(s).locator("body").aria_snapshot(),
    "YAML": lambda lab, s: _yaml(_settings(s)),
    "XML": lambda lab, s: Call({}, _xml(s), html.escape(s)),
    "CSV": lambda lab, s: _written(lambda file: csv.writer(file).writerows(_rows(s))),
    "pprint": lambda lab, s: pprint.pformat(_parameter(s), width=40),
    "pandas, printed": lambda lab, s: str(_frame(s)),
    "rich table": lambda lab, s: _rich(s, as_table=True),
    "form body": lambda lab, s: Call(
        {}, urlencode({"user": "a", "password": s, "next": "/"}), quote(s, safe="")
    ),
    "e-mail": lambda lab, s: _mail(s),
}
HELD_OUT: dict[str, Source] = {
    "bash declare -p": lambda lab, s: lab.run('export API_TOKEN="$S"; declare -p API_TOKEN HOME', s),
    "ps": lambda lab, s: lab.run(
        "bash -c 'ps -ww -o pid,args -p $$; true' worker --db-password=\"$S\" --fast", s
    ),
    "make -p": lambda lab, s: lab.run(
        "make -pn 2>&1 | grep -B1 -A1 '^DEPLOY'", Makefile=f"DEPLOY_TOKEN := {s}\n"
    ),
    "yq": lambda lab, s: lab.run("yq -y . a.json", a_json=json.dumps([{"name": "DB_PASSWORD", "value": s}])),
    "git diff --word-diff": lambda lab, s: _git(lab, s, "git diff --word-diff"),
    "git blame": lambda lab, s: _git(lab, s, "git blame app.yml"),
    "git config -l": lambda lab, s: lab.run(
        'git config --global sendemail.smtpPass "$S"; git config -l --global', s
    ),
    "diff -y": lambda lab, s: lab.run(
        "diff -y -W 200 a.env b.env", a_env=_env_file(s), b_env=_env_file(s[::-1])
    ),
    "column -t": lambda lab, s: lab.run(
        "column -t a.txt", a_txt="".join("{} {} {}\n".format(*row) for row in _rows(s))
    ),
    "wget -d": lambda lab, s: _cookie(lab, s, 'wget -d -O /dev/null "$URL"'),
    "curl's cookie jar": lambda lab, s: _cookie(lab, s, 'curl -s -o /dev/null -c - "$URL"'),
    "ssh-keygen": lambda lab, s: _private_key(lab.run("ssh-keygen -q -t ed25519 -N '' -f k; cat -n k")),
    "sqlite3 -line": lambda lab, s: _sqlite(lab, s, "sqlite3 -line db 'SELECT * FROM users'"),
    "sqlite3 .dump": lambda lab, s: _sqlite(lab, s, "sqlite3 db .dump"),
    "psql -x": lambda lab, s: lab.psql("psql $DB -x -c 'TABLE users'", s),
    "psql -H": lambda lab, s: Call({}, lab.psql("psql $DB -H -c 'TABLE users'", s), html.escape(s)),
    "database rows as JSON": lambda lab, s: _selected("SELECT u.password, u.* FROM users u", s, json.dumps),
    "kubectl, JSON": lambda lab, s: _kubectl(lab, s, "json"),
    "terraform state": lambda lab, s: _terraform(lab, s, "cat terraform.tfstate"),
    "aws secretsmanager": lambda lab, s: lab.aws(
        "secretsmanager get-secret-value --secret-id db",
        {"Name": "db", "SecretString": json.dumps({"user": "a", "password": s})},
    ),
    "aws ssm, text": lambda lab, s: lab.aws("ssm get-parameter --name /prod/db --output text", _parameter(s)),
    "aws configure": lambda lab, s: lab.run(
        'aws configure set aws_secret_access_key "$S"; cat .aws/credentials', s
    ),
    "kubectl config": lambda lab, s: lab.run(
        'kubectl config set-credentials a --token="$S"; cat .kube/config', s
    ),
    "Perl's Data::Dumper": lambda lab, s: lab.run(
        "perl -MData::Dumper -e 'print Dumper({user => 1, password => $ENV{S}})'", s
    ),
    "Chromium's HTML": lambda lab, s: Call({}, lab.login_page(s).content(), html.escape(s)),
    "property list": lambda lab, s: Call({}, plistlib.dumps(_settings(s)).decode(), html.escape(s)),
    "dataclass repr": lambda lab, s: repr([Login("alice", s)]),
    "difflib": lambda lab, s: "".join(
        difflib.ndiff(_ini(s[::-1]).splitlines(True), _ini(s).splitlines(True))
    ),
    "pandas, JSON": lambda lab, s: _frame(s).to_json(),
    "Markdown table": lambda lab, s: _tabulated(s, "github"),
    "rich, pretty": lambda lab, s: _rich(s, as_table=False),
    "JSON log line": lambda lab, s: Call(
        {}, "INFO " + json.dumps({"msg": json.dumps({"dsn": _url(s)})}), quote(s, safe="")
    ),
}
