"""A wrong setting is reported at once, and `check()` says whether a call could be recorded."""

import ast
import errno
import logging
import os
import re
from pathlib import Path

import pytest
from helpers import PROJECT, Disk, calls, cli, record, rows

from arcaeon_instrument import (
    HostedWitness,
    InvalidInputError,
    Recorder,
    RecordingError,
    instrument,
    record_tool,
)
from arcaeon_instrument._internal.recording import options

PASSWORD = "s3cret-Pa55word"


def logged(caplog, level):
    return [each.getMessage() for each in caplog.records if each.levelno == level]


def variables_in_the_source():
    """Return the variables that the package names, in full or as an option for `from_environment`."""
    files = set(PROJECT.glob("arcaeon_instrument/**/*.py"))
    texts = [file.read_text() for file in files]
    texts = [re.sub(r"(?s)\nVARIABLES = \(.*?\)", "", text) for text in texts]
    nodes = [
        node
        for text in texts
        if "ARCAEON_" in text or "from_environment" in text or "positive(" in text
        for node in ast.walk(ast.parse(text))
    ]
    constants = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    found = {text for text in constants if re.fullmatch(r"ARCAEON_\w+", text)}

    def first_arguments(readers, among):
        for node in among:
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in readers and node.args:
                yield node.args[0]

    # A function that passes its first parameter on to `from_environment` reads a variable too.
    readers = {"from_environment"}
    for function in [node for node in nodes if isinstance(node, ast.FunctionDef) and node.args.args]:
        passed = first_arguments({"from_environment"}, ast.walk(function))
        if any(getattr(each, "id", None) == function.args.args[0].arg for each in passed):
            readers.add(function.name)
    named = [each.value for each in first_arguments(readers, nodes) if isinstance(each, ast.Constant)]
    return found | {f"ARCAEON_{option.upper()}" for option in named}


def test_the_list_of_variables_is_what_the_source_reads():
    assert set(options.VARIABLES) == variables_in_the_source(), "update VARIABLES in recording/options.py"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("ARCAEON_SIGNINGKEY", "ARCAEON_SIGNING_KEY"),
        ("ARCAEON_WITNES", "ARCAEON_WITNESS"),
        ("ARCEON_STORE", "ARCAEON_STORE"),
        ("arcaeon_policy", "ARCAEON_POLICY"),
        ("ARCAEON_ENCRYPTION", None),
    ],
)
def test_a_misspelt_variable_gets_one_warning_without_its_value(monkeypatch, caplog, name, meant):
    monkeypatch.setattr(options, "_warned_of", set())
    monkeypatch.setenv(name, PASSWORD)
    Recorder("billing")
    Recorder("support")
    (warning,) = logged(caplog, logging.WARNING)
    assert name in warning
    assert warning.endswith(f"Did you mean {meant}?" if meant else "ignored.")
    assert PASSWORD not in warning


def test_the_variables_of_other_programs_get_no_warning(monkeypatch):
    for name in (
        "ARCAEON_WITNESS_SERVICE_HOST",
        "ARCAEON_PORT_80_TCP",
        "ARCAEON_HOME",
        "ARCHIVE_STORE",
        "ARCH",
    ):
        monkeypatch.setenv(name, "1")
    assert options.unknown_variables() == {}


def test_a_command_warns_of_a_misspelt_variable(monkeypatch):
    monkeypatch.setenv("ARCAEON_STOR", "elsewhere")
    assert "Did you mean ARCAEON_STORE?" in cli("verify").stderr


@pytest.mark.parametrize(
    "location",
    [
        "",
        " ",
        '""',
        "${AUDIT_DATABASE_URL}",
        "$AUDIT_DATABASE_URL",
        "postgresql://agent:$(DB_PASSWORD)@db/audit",
        "arn:aws:secretsmanager:eu-west-1:123456789012:secret:audit",
        f"postgress://agent:{PASSWORD}@db/audit",
        f"postgresql//agent:{PASSWORD}@db/audit",
        f"postgresql;//agent:{PASSWORD}@db/audit",
        f"agent:{PASSWORD}@db/audit",
        "postgresql:/db/audit",
        "postgresql:db/audit",
    ],
)
def test_a_store_that_cannot_be_meant_is_refused_and_not_quoted(monkeypatch, location):
    monkeypatch.setenv("ARCAEON_STORE", location)
    with pytest.raises(InvalidInputError) as refusal:
        instrument("billing")
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize("location", ["postgres/audit", "audit@home", "./postgresql:db", "C$/audit"])
def test_a_folder_with_an_unusual_name_is_accepted(location):
    record(location)
    assert len(calls(location)) == 1


def test_an_empty_variable_stops_the_hook_but_not_a_recorder_that_names_its_store(monkeypatch, store):
    monkeypatch.setenv("ARCAEON_STORE", "")
    record(store)
    hook = cli("hook", stdin=b"{}")
    assert hook.returncode == 2
    assert "ARCAEON_STORE is empty" in hook.stderr


@pytest.mark.parametrize("variable", ["ARCAEON_SIGNING_KEY", "ARCAEON_SUBJECT_KEY", "ARCAEON_WITNESS_KEY"])
@pytest.mark.parametrize(
    "reference",
    [
        "${PRODUCTION_AUDIT_LEDGER_SIGNING_KEY}",
        "$PRODUCTION_AUDIT_LEDGER_SIGNING_KEY",
        '"$(PRODUCTION_AUDIT_LEDGER_SIGNING_KEY)"',
        "{{ .Values.audit.ledger.signingKey }}",
        "arn:aws:secretsmanager:eu-west-1:123456789012:secret:audit-AbCdEf",
        "@Microsoft.KeyVault(VaultName=audit;SecretName=signing)",
    ],
)
def test_a_reference_to_a_key_is_not_taken_for_the_key(monkeypatch, variable, reference):
    monkeypatch.setenv(variable, reference)
    with pytest.raises(InvalidInputError, match=f"{variable} holds a reference"):
        HostedWitness("http://127.0.0.1") if "WITNESS" in variable else Recorder("billing")


def test_a_store_that_was_made_with_a_reference_opens_with_that_text_in_a_file(monkeypatch, store):
    Path("key").write_text("${PRODUCTION_AUDIT_LEDGER_SUBJECT_KEY}")
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "key")
    record(store)
    assert len(calls(store)) == 1


def test_check_creates_no_store_and_adds_no_row(recorder, store):
    recorder.check()
    assert not store.exists()
    record(store)
    before = rows(store)
    recorder.check()
    assert rows(store) == before


def test_check_fails_while_the_disk_does(recorder, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", fail)
        with pytest.raises(RecordingError, match="Input/output error"):
            recorder.check()
    recorder.check()


def test_check_fails_while_rows_wait_for_the_store(recorder, store, monkeypatch):
    disk = Disk(monkeypatch)

    @record_tool(recorder=recorder)
    def fill_the_disk():
        disk.full = True

    fill_the_disk()
    with pytest.raises(RecordingError, match="No space left"):
        recorder.check()
    disk.full = False
    recorder.check()
    assert calls(store)[0]["status"] == "ok"


def put_a_file_in_the_way(store, monkeypatch):
    store.write_text("")
    return "is not a folder"


def use_another_subject_key(store, monkeypatch):
    record(store)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)
    return "another subject key"


def lose_the_subject_key(store, monkeypatch):
    record(store)
    (store / "private/subject.key").unlink()
    return "is missing"


@pytest.mark.parametrize("spoil", [put_a_file_in_the_way, use_another_subject_key, lose_the_subject_key])
def test_instrument_and_check_both_foresee_that_a_call_will_be_refused(store, monkeypatch, caplog, spoil):
    reason = spoil(store, monkeypatch)
    recorder = instrument("billing", store=store)
    (error,) = logged(caplog, logging.ERROR)
    assert reason in error
    assert "tools are refused" in error
    with pytest.raises(RecordingError, match=reason):
        recorder.check()
    with pytest.raises(RecordingError):
        record_tool(lambda: None, name="refund")()


def test_instrument_is_silent_about_a_store_that_works(store, caplog):
    instrument("billing", store=store)
    assert not caplog.records
    assert not store.exists()
