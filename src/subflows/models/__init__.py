"""The `Model` protocol and the models that come with subflows."""
