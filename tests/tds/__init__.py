"""A stand-in for SQL Server that the real pyodbc and FreeTDS log in to, and a relay that loses messages.

The endpoint sends the errors that a test scripts. The relay breaks the network, in front of the endpoint
or of a real server.
"""

from tds.endpoint import Endpoint
from tds.relay import Relay

__all__ = ["Endpoint", "Relay"]
