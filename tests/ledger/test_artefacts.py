"""Binding files and URLs by their digests, and checking them again."""

import pytest
from helpers import respond, web_server

from arcaeon_instrument import FetchError, bind_artefact, digest_bytes, verify_artefact


@pytest.fixture
def site():
    class Site:
        body, hits = b"price: 10", 0

    def answer(request):
        Site.hits += 1
        match request.path.partition("?")[0]:
            case "/cut":
                respond(request, Site.body, headers={"Content-Length": 999})
            case "/moved":
                respond(request, b"", 302, {"Location": "/page?access_token=0penSesame42"})
            case "/page":
                respond(request, Site.body)
            case _:
                respond(request, b"", 404)

    with web_server(answer) as Site.url:
        yield Site


def test_a_url_is_bound_and_fetched_again(site):
    bound = bind_artefact(f"{site.url}/page")
    assert bound["digest"] == digest_bytes(b"price: 10")
    assert bound["source_meta"]["http_status"] == 200
    assert verify_artefact(bound)["verdict"] == "digest_consistent" and site.hits == 1
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_match"
    site.body = b"price: 99"
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_mismatch"
    bound["subject"]["name"] = f"{site.url}/gone"
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_unavailable"


def test_a_cut_missing_or_overlong_download_is_refused(site):
    for path in ("cut", "gone"):
        with pytest.raises(FetchError):
            bind_artefact(f"{site.url}/{path}")
    with pytest.raises(ValueError, match="fetch_cap"):
        bind_artefact(f"{site.url}/page", fetch_cap=3)


def test_secrets_in_urls_are_masked(site):
    bound = bind_artefact(f"{site.url}/moved?token=hunter2hunter2&page=2")
    assert "hunter2" not in str(bound) and "0penSesame42" not in str(bound) and "page=2" in str(bound)
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_unavailable"
    with pytest.raises(FetchError) as failure:
        bind_artefact(f"{site.url}/gone?token=hunter2hunter2")
    assert "hunter2" not in str(failure.value)


def test_a_changed_file_is_a_mismatch(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    bound = bind_artefact("a.txt")
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_match"
    (tmp_path / "a.txt").write_text("two")
    assert verify_artefact(bound, refetch=True)["verdict"] == "live_mismatch"


@pytest.mark.parametrize("text", ["x" * 100_000, "a\0b"])
def test_text_that_cannot_be_a_path_is_hashed(text):
    assert bind_artefact(text, canon="raw-bytes")["digest"] == digest_bytes(text.encode())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("sha256:", "md5:", "unknown_algorithm"),
        ("raw-bytes", "cooked", "unknown_recipe"),
        (":v1:", ":v9:", "unknown_recipe_version"),
        (":v1:", ":v1:zz", "malformed_digest"),
        (digest_bytes(b"price: 10")[-64:], "0" * 64, "subject_digest_mismatch"),
    ],
)
def test_a_failed_artefact_names_its_reason_and_is_never_fetched(site, old, new, reason):
    bound = bind_artefact(f"{site.url}/page")
    result = verify_artefact({**bound, "digest": bound["digest"].replace(old, new)}, refetch=True)
    assert (result["reason"], result["digest_ok"], result["refetch"], site.hits) == (
        reason,
        False,
        "skipped",
        1,
    )
