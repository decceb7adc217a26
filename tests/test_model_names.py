"""The manual, the examples and our messages name no model that has been retired."""

import datetime
import importlib.util
import json
import re
from pathlib import Path

from genai_prices.data import providers

ROOT = Path(__file__).parent.parent
NAME = re.compile(r"(?:\b(?:anthropic|openai|gemini)/|\bmodel=\")((?:claude|gpt|gemini|o\d)[\w.-]*\w)")


def table_date():
    """The last day on which a price in the table changed. The table also knows of changes that are still to come."""
    models = [model for provider in providers for model in provider.models]
    prices = [price for model in models if isinstance(model.prices, list) for price in model.prices]
    prices += [variant for model in models for variant in model.price_variants or ()]
    dates = [price.constraint.start_date for price in prices if hasattr(price.constraint, "start_date")]
    return max(date for date in dates if date <= datetime.date.today())


def retired_in(text):
    folder = Path(importlib.util.find_spec("litellm").origin).parent  # without importing it
    rows = json.loads((folder / "model_prices_and_context_window_backup.json").read_bytes())
    today = table_date().isoformat()
    return sorted({name for name in NAME.findall(text) if rows.get(name, {}).get("deprecation_date", "9") <= today})


def test_a_retired_model_is_noticed():
    assert retired_in("Give --model anthropic/claude-sonnet-4-5.") == ["claude-sonnet-4-5"]


def test_no_retired_model_is_named():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.*"), *ROOT.glob("src/**/*.py")]
    text = "\n".join(path.read_text() for path in paths if path.suffix != ".pyc")
    assert NAME.search(text)
    assert retired_in(text) == []
