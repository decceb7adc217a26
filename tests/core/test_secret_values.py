import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from subflows.core.secrets.values import Secrets
from subflows.models.configs import storable

SECRET = """OPENAI_API_KEY PGPASSWORD apiKey x-api-key STRIPE_KEY GITHUB_PAT AWS_SECRET_ACCESS_KEY Authorization Cookie
    APIKEY SSHPASS DB_PASS MYSQL_PWD npm_config__authToken clientSecret SECRET_KEY_BASE API_KEY_2 GH_TOKEN API_TOKENS
    SLACK_WEBHOOK_URL Ocp-Apim-Subscription-Key VAULT_SECRET_ID PROJECT_KEY_SECRET"""
PLAIN = """GIT_AUTHOR_NAME JIRA_PROJECT_KEY CASSANDRA_KEYSPACE TOKENIZERS_PARALLELISM MAX_TOKENS SSH_AUTH_SOCK
    PASSTHROUGH TLS_KEY_FILE SSH_KEY_PATH PATH PWD GIT_ASKPASS AUTH_MODE TOKEN_URL Idempotency-Key pageToken
    KEYBOARD MONKEY"""


@pytest.mark.parametrize("name", [*SECRET.split(), *PLAIN.split()])
def test_a_name_is_judged_by_its_whole_words(name):
    assert Secrets({name: "a-value"}).hide("a-value") == ("[hidden]" if name in SECRET.split() else "a-value")


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("postgresql://app:{}@db/app", "planted"),
        ("postgresql://app:{}@db/app", "pw"),
        ("postgresql://app:{}@db/app", "p@ss/w#rd"),
        ("postgresql://app:{}@db/app", "12/planted"),
        ("redis://:{0}@one:6379,redis://:{0}@two:6379", "planted"),
        ("https://{}@example.test/repo.git", "ghp_0123456789abcdef"),
        ("https://example.test/?page=2&token={}&sort=up", "planted"),
        ("jdbc:mysql://db/app?password={}", "pw"),
        ("jdbc:oracle:thin:app/{}@db:1521/app", "planted"),
        ("app:{}@tcp(db:3306)/app", "planted"),
        ("host=db password={} user=app", "planted"),
        ("host=db password={} user=app", "'two words'"),
        ("host=db password={} user=app", "one&two;three"),
        ("Server=db;Pwd={};Database=app", "two words"),
        ("--api-key={}", "planted"),
        ("X-Api-Key: {}", "planted"),
        ('{{"Authorization": "{}"}}', "Bearer planted"),
    ],
)
def test_a_password_is_hidden_whatever_holds_it(form, secret):
    text = form.format(secret)
    for source in (text, ["program", text], {"settings": {"ADDRESS": text}}):
        assert Secrets(source).hide(text) == form.format("[hidden]")


@pytest.mark.parametrize(
    "text",
    [
        "ssh://git@example.test:22/repo",
        "postgresql://db:5432/application?user=ann@example.test",
        "http://[::1]:8080/@scope/package",
        "image:latest@sha256:0123abcd",
        "sorted(rows, key=lambda row: row)",
        "Basic arithmetic",
        "https://example.test/?key=PLATFORM&author=annsmith",
    ],
)
def test_what_only_looks_like_a_login_stays(text):
    assert not Secrets(text)


def test_a_secret_is_hidden_in_part_and_in_other_spellings():
    key = 'a "key"/é'
    headers = {"Authorization": "Bearer the-token", "Cookie": "a=first-cookie; b=second-cookie"}
    secrets = Secrets(headers, ["--token", key, "--name", "ann smith"], "amqp://app:p%40ssword@queue")
    for text in ("the-token", "second-cookie", "p@ssword", key, quote(key), json.dumps(key)[1:-1]):
        assert secrets.hide(f"ann smith: {text}.") == "ann smith: [hidden]."


def test_an_error_also_loses_what_only_may_be_a_secret():
    options = {"extra_headers": {"X-Tenant": "first-value"}, "MYTOKENS": "second-value", "url": "http://third-value@a"}
    assert Secrets(options, wary=True).hide("first-value second-value third-value") == "[hidden] [hidden] [hidden]"


def test_a_models_stored_options_hold_no_key():
    plain = {"max_tokens": 5, "stop_token_ids": [1], "tokenizer": "gpt2-large", "extra_body": {"top_k": 3}}
    private = {"api_key": "k", "hf_token": "k", "github_pat": "planted", "token_2": "planted", "api_base": "a"}
    assert storable(plain | private | {"dsn": "host=db password=planted"}, ()) == plain


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "ab", "aba", "abab", "aab", " "])))
def test_a_stream_is_hidden_as_its_whole_text_is(pieces):
    secrets = Secrets({"token": "ababab", "key": "abababaa", "password": "baabab"})
    shown = held = ""
    for piece in pieces:
        more, held = secrets.hide_so_far(held + piece)
        shown += more
    assert shown + secrets.hide(held) == secrets.hide("".join(pieces))
