"""The `Idempotency-Key` header. `rules.py` decides; each framework's module only translates."""
