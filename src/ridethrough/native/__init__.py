"""`Database` and `AsyncDatabase`. `core.py` does the work; the other two give it its signatures."""
