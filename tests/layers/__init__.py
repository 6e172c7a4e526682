"""A package, so that the tests can share their examples and references."""
