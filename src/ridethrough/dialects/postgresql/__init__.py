"""PostgreSQL 13 and later. This module is a `Dialect`; its sets of SQLSTATEs may be added to."""

from ridethrough.dialects.postgresql.commands import *  # noqa: F403
from ridethrough.dialects.postgresql.errors import *  # noqa: F403
from ridethrough.dialects.postgresql.ledger import *  # noqa: F403
from ridethrough.dialects.postgresql.roles import *  # noqa: F403
