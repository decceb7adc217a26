from tests.models.servers import Messages
from tests.models.test_search_budgets import URL, claude

SCRIPT = 'return [each.url for each in (await ctx.agent("ask", "When?", tools=["web_search"])).citations]'


def test_the_flag_offers_the_search_and_show_has_its_calls_and_sources(cli, tmp_path, monkeypatch):
    (tmp_path / "s.script").write_text(SCRIPT)
    assert "unknown tool 'web_search'" in cli("run s.script --model anthropic/claude-haiku-5-5").stderr
    with Messages(claude) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
        done = cli("run s.script --model anthropic/claude-haiku-5-5 --web-search")
    assert URL in done.stdout, done.stderr
    shown = cli("show workflow-2 ask").stdout
    assert shown.count("the provider runs web_search") == 5
    assert f"{URL} | T" in shown


def test_a_dry_run_finds_that_the_model_cannot_search(cli, tmp_path):
    (tmp_path / "s.script").write_text('return (await ctx.agent("ask", "When?", tools=["web_search"])).unwrap()')
    line = "check s.script --web-search --model"
    assert cli(f"{line} anthropic/claude-haiku-5-5").returncode == 0
    done = cli(f"{line} small --base-url http://127.0.0.1:9")
    assert "small has no web search" in done.stderr + done.stdout
