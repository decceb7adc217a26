"""The stages of a call: slots, rates, budgets, retries and fallbacks."""
