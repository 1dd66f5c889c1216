"""Which part of a URL is secret."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.data import Source
from pipeline.config.urls import split_url, without_secrets
from pipeline.errors import UserError
from tests.data.sources import texts


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://alice@corp.example:PW@127.0.0.1:81/a.txt", "http://127.0.0.1:81/a.txt"),
        ("https://TOKEN@example.org/a.txt#token=PW", "https://example.org/a.txt"),
        ("https://u:PW@[::1]:81/a.txt;jsessionid=PW", "https://[::1]:81/a.txt"),
        ("https://u:PW@example.org/a.txt?mail=a@b.org&key=PW", "https://example.org/a.txt"),
        ("https://u:PW@nas/a.txt?next=http://b.org/PW", "https://nas/a.txt"),
        ("https://u:P W://x@nas/a.txt", "https://nas/a.txt"),
        ("https://cdn.example/npm/tales@1.0.2/a.txt", "https://cdn.example/npm/tales@1.0.2/a.txt"),
        ("https://u:P@SS.WORD/1@example.org/a.txt", "https://…/a.txt"),
        ("ftp://u:PW", "ftp://…"),
        ("see s3://u:PW@a.org/x and https://b.org/y?PW too", "see s3://a.org/x and https://b.org/y too"),
        ("https://u:PW@a.org/x, https://u:PW@b.org/y", "https://a.org/x, https://b.org/y"),
        ("Is a@b.org there? #1", "Is a@b.org there? #1"),
    ],
)
def test_only_the_host_and_the_path_are_shown(text, shown):
    assert without_secrets(text) == shown
    assert without_secrets(shown) == shown


SECRETS = st.text("XY@/:#?%.& 1", max_size=12)


@given(st.sampled_from(["X", "X@X.XY"]), SECRETS, st.sampled_from(["", "?X=Y@X.XY&Y", "#X=Y"]))
def test_no_part_of_any_password_is_shown(user, password, tail):
    source = Source(path=f"https://{user}:{password}@example.org/a.txt{tail}")
    assert not {"x", "y"} & set(
        f"{source.label} {source.dump()['path']}".lower().replace("example.org", "").replace(".txt", "")
    )


def test_a_valid_url_with_an_address_in_its_path_goes_to_its_own_host():
    url = split_url("https://bob:PW@cloud.example/files/bob@corp.example/a.txt")
    assert (url.login, url.address) == ("bob:PW", "https://cloud.example/files/bob@corp.example/a.txt")


def test_a_url_of_another_scheme_is_refused_without_its_password():
    with pytest.raises(UserError, match=r"^data.text: ftp://example.org/a.txt: only http"):
        texts("ftp://u:PW@example.org/a.txt")
