"""psycopg 3."""

from ridethrough.errors import SetupError

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise SetupError("PostgreSQL needs its driver: pip install 'ridethrough[postgresql]'") from error
