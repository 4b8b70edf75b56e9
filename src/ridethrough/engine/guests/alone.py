"""A framework's statement outside any transaction."""

from ridethrough.engine.commit import execute_alone, execute_unprotected
from ridethrough.engine.guests.ports import Work
from ridethrough.engine.guests.transaction import link_of
from ridethrough.engine.transaction import Transaction


async def run_alone(work: Work, transaction: Transaction) -> None:
    statement, text = link_of(transaction.line).bind(work, with_commands=True), work.text
    # Our COMMIT would pass over results that the program has yet to read, or would add nothing.
    if text.may_commit or (text.writes and not transaction.dialect.LEDGER_FORMAT):
        is_atomic = work.is_plain and not text.may_commit  # executemany commits row by row
        statement.deliver(await execute_unprotected(transaction, statement, is_atomic))
    elif text.is_query or text.writes or text.is_script or text.names or not work.is_plain:
        await execute_alone(transaction, statement, statement.deliver)
    else:  # SET, SHOW and the like commit nothing, and some mean something else inside a transaction
        reply = await transaction.line.exchange([statement])
        if reply.error:
            transaction.fail(reply.error)
        statement.deliver(reply.results[0])
