"""PostgreSQL 13 and later. This module is a `LedgerDialect`; its sets of SQLSTATEs may be added to."""

from ridethrough.dialects.postgresql.commands import *  # noqa: F403
from ridethrough.dialects.postgresql.errors import *  # noqa: F403
from ridethrough.dialects.postgresql.ledger import *  # noqa: F403
from ridethrough.dialects.postgresql.roles import *  # noqa: F403
from ridethrough.dialects.postgresql.text import *  # noqa: F403

SYSTEM = "postgresql"
RETRIES = STREAMS = True
