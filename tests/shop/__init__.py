"""The Django app that the tests' models belong to."""
