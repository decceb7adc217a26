"""Templates and expressions. The host runs those that it trusts, and a child runs those that a model wrote."""
