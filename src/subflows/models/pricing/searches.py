"""The input tokens that a provider's web searches add to a request, as a bound for budgets."""

from __future__ import annotations

from subflows.models.profiles.table import profile_of

# In recorded traffic, a search's results came to 7,300 tokens at most. The instructions came to about 2,200 on Claude,
# and 4,400 on GPT.
_RESULTS = 10_000
_INSTRUCTIONS = 5000


def tokens_with_searches(input_tokens: int, searches: int, model: str) -> int:
    """Claude is billed for all that came before after each search, so ten of them have used 400,000 tokens."""
    prompt = input_tokens + _INSTRUCTIONS
    if profile_of(model).family != "claude":
        return prompt + searches * _RESULTS
    return sum(prompt + done * _RESULTS for done in range(searches + 1))
