"""SQL Server's errors, each with its severity and how much it undoes."""

import enum


class Ends(enum.Enum):
    STATEMENT = enum.auto()
    """The batch and the transaction go on, unless XACT_ABORT is on."""
    BATCH = enum.auto()
    """It did not compile. The transaction goes on."""
    TRANSACTION = enum.auto()
    CONNECTION = enum.auto()


_ERRORS = {
    102: (15, Ends.BATCH, "Incorrect syntax near '{}'."),
    208: (16, Ends.BATCH, "Invalid object name '{}'."),
    245: (
        16,
        Ends.TRANSACTION,
        "Conversion failed when converting the nvarchar value '{}' to data type int.",
    ),
    266: (
        16,
        Ends.STATEMENT,
        "Transaction count after EXECUTE indicates a mismatching number of statements.",
    ),
    515: (16, Ends.STATEMENT, "Cannot insert the value NULL into column '{}'. INSERT fails."),
    596: (21, Ends.CONNECTION, "Cannot continue the execution because the session is in the kill state."),
    628: (16, Ends.TRANSACTION, "Cannot issue SAVE TRANSACTION when there is no active transaction."),
    976: (14, Ends.TRANSACTION, "The target database, 'shop', is currently not accessible for queries."),
    978: (14, Ends.TRANSACTION, "The target database ('shop') is accessible when the intent is read only."),
    983: (14, Ends.TRANSACTION, "Unable to access availability database 'shop'."),
    1205: (13, Ends.TRANSACTION, "Transaction (Process ID 52) has been chosen as the deadlock victim."),
    1222: (16, Ends.STATEMENT, "Lock request time out period exceeded."),
    2627: (14, Ends.STATEMENT, "Violation of UNIQUE KEY constraint. The duplicate key value is ({})."),
    3902: (16, Ends.STATEMENT, "The COMMIT TRANSACTION request has no corresponding BEGIN TRANSACTION."),
    3903: (16, Ends.STATEMENT, "The ROLLBACK TRANSACTION request has no corresponding BEGIN TRANSACTION."),
    3906: (16, Ends.TRANSACTION, 'Failed to update database "shop" because the database is read-only.'),
    3960: (16, Ends.TRANSACTION, "Snapshot isolation transaction aborted due to update conflict."),
    4060: (11, Ends.CONNECTION, 'Cannot open database "{}" requested by the login. The login failed.'),
    6401: (16, Ends.STATEMENT, "Cannot roll back {}. No transaction or savepoint of that name was found."),
    8134: (16, Ends.STATEMENT, "Divide by zero error encountered."),
    10928: (20, Ends.CONNECTION, "Resource ID : 1. The request limit for the database has been reached."),
    18456: (14, Ends.CONNECTION, "Login failed for user '{}'."),
    40197: (20, Ends.CONNECTION, "The service has encountered an error processing your request."),
    40501: (20, Ends.CONNECTION, "The service is currently busy. Retry the request after 10 seconds."),
    40613: (17, Ends.CONNECTION, "Database 'shop' on server 'scripted' is not currently available."),
    41305: (16, Ends.TRANSACTION, "The current transaction failed to commit due to a validation failure."),
}


class ServerError(Exception):
    def __init__(self, number, detail=""):
        self.number = number
        self.severity, self.ends, text = _ERRORS.get(number, (16, Ends.BATCH, "{}"))
        self.message = text.format(detail)
