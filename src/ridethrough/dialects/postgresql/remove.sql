-- Removes the ridethrough ledger. Nothing cascades, so nothing of the user's goes with it.
DO $remove$
BEGIN
PERFORM pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('ridethrough install', 0));
DROP FUNCTION IF EXISTS
    ridethrough.caller, ridethrough.insist, ridethrough.row_id, ridethrough.born, ridethrough.hello,
    ridethrough.is_new_here, ridethrough.mark, ridethrough.seal, ridethrough.counts, ridethrough.retire,
    ridethrough.claim, ridethrough.complete, ridethrough.advance, ridethrough.expire, ridethrough.purge;
DROP TABLE IF EXISTS ridethrough.request, ridethrough.batch, ridethrough.slot;
DROP SEQUENCE IF EXISTS ridethrough.horizon;
BEGIN
    DROP SCHEMA IF EXISTS ridethrough;
EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN
    NULL;  -- it holds something else, or was made for us by another
END;
END $remove$
