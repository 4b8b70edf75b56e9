-- The ridethrough ledger, format 1. A second run, by any role, changes and locks no table.
-- Errors: RT001 slot refused (run again on a new slot), RT002 no claim on the key,
-- RT003 not the current primary, 22023 bad argument.
DO $install$
DECLARE
    stray record;
BEGIN
-- IF NOT EXISTS alone races with other installers.
PERFORM pg_advisory_xact_lock(hashtextextended('ridethrough install', 0));
IF EXISTS (SELECT FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
           WHERE s.nspname = 'ridethrough' AND c.relname = 'slot') THEN
    RETURN;
END IF;
IF EXISTS (SELECT FROM pg_publication WHERE puballtables)
   AND current_setting('ridethrough.subscribers_ready', true) IS DISTINCT FROM 'on' THEN
    RAISE 'a FOR ALL TABLES publication would stop subscribers that lack the ledger'
        USING ERRCODE = '55000',
              HINT = 'Install on each subscriber first, then here with --subscribers-ready.';
END IF;

-- Not IF NOT EXISTS: that asks for the right to create a schema even when one was made for us.
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'ridethrough') THEN
    CREATE SCHEMA ridethrough;
END IF;

-- Only the key is indexed and pages are left mostly empty, so that updates stay on their page.
CREATE TABLE ridethrough.slot (
    id      uuid PRIMARY KEY,  -- row_id() of the client's slot
    n       bigint NOT NULL,   -- commits made on this slot
    open    boolean NOT NULL,
    touched timestamptz NOT NULL
) WITH (fillfactor = 20);

-- A slot born before the horizon may have been purged, so its missing row proves nothing.
-- It is a sequence because a sequence is read past the snapshot of an old transaction.
EXECUTE format('CREATE SEQUENCE ridethrough.horizon MINVALUE 0 START %s',
               floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint);

-- Keys belong to the role that made them. scope and key are UTF-8, result is MessagePack.
CREATE TABLE ridethrough.request (
    owner       name NOT NULL,
    scope       bytea NOT NULL,
    key         bytea NOT NULL,
    fingerprint bytea NOT NULL,
    result      bytea,  -- NULL until complete(), in the same transaction
    expires     timestamptz NOT NULL,
    PRIMARY KEY (owner, scope, key)
);
CREATE INDEX ON ridethrough.request (expires);

-- An unfinished batch never expires: a runner that found no row would start again from the first item.
CREATE TABLE ridethrough.batch (
    owner   name NOT NULL,
    scope   bytea NOT NULL,
    key     bytea NOT NULL,
    done    bigint NOT NULL,
    digest  bytea NOT NULL,  -- of the function's name and the items done
    expires timestamptz,     -- NULL until it has finished
    PRIMARY KEY (owner, scope, key)
) WITH (fillfactor = 50);

-- The role that called, after any SET ROLE. current_user would be the owner of the function.
CREATE FUNCTION ridethrough.caller() RETURNS name LANGUAGE sql STABLE AS
$$ SELECT coalesce(nullif(current_setting('role'), 'none')::name, session_user) $$;

-- Make this commit wait for the synchronous standby, and let a cancelled wait's WARNING through.
CREATE FUNCTION ridethrough.insist() RETURNS void LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply';
    SELECT set_config('client_min_messages', 'warning', true);
$$;

-- A slot is 48 bits of server time in ms, then 80 random bits. Whoever knows it can mark it, and
-- every role can read the table and application_name, so both show only a hash of it.
CREATE FUNCTION ridethrough.row_id(p_slot uuid) RETURNS uuid LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.encode(pg_catalog.byteacat(
        pg_catalog.substr(pg_catalog.uuid_send(p_slot), 1, 6),
        pg_catalog.substr(pg_catalog.sha256(pg_catalog.uuid_send(p_slot)), 1, 10)), 'hex')::pg_catalog.uuid
$$;

CREATE FUNCTION ridethrough.born(p_slot uuid) RETURNS bigint LANGUAGE sql IMMUTABLE AS
$$ SELECT ('x' || encode(substr(uuid_send(p_slot), 1, 6), 'hex'))::bit(48)::bigint $$;

-- Writes nothing. timeline is NULL on a standby. A later format keeps every function of this one.
CREATE FUNCTION ridethrough.hello(OUT ledger text, OUT format int, OUT timeline bigint, OUT now_ms bigint)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.system_identifier || '/' || d.oid, 1,
           CASE WHEN NOT pg_is_in_recovery()
                THEN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint END,
           greatest(floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint, h.last_value)
    FROM pg_control_system() c, pg_database d, ridethrough.horizon h
    WHERE d.datname = current_database()
$$;

-- What mark() checks when it has made a slot's row. After the insert, not before: purge moves the
-- horizon first and deletes second.
CREATE FUNCTION ridethrough.is_new_here(p_slot uuid, p_ledger text, p_timeline bigint) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT ridethrough.born(p_slot) >= h.last_value
           AND (here.ledger, here.timeline) IS NOT DISTINCT FROM (p_ledger, p_timeline)
    FROM ridethrough.hello() here, ridethrough.horizon h
$$;

-- The last statement before COMMIT; an error here stops that COMMIT. Returns whether it marked.
-- Every write pays for this function, and SET search_path is a large part of a call. So it has none,
-- and every function, operator and type in it MUST name its schema, or a caller could substitute its own.
CREATE FUNCTION ridethrough.mark(p_slot uuid, p_ledger text, p_timeline bigint, p_n bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    v_id pg_catalog.uuid := ridethrough.row_id(p_slot);
    v_n  pg_catalog.int8;
BEGIN
    IF pg_catalog.pg_current_xact_id_if_assigned() IS NULL
       AND pg_catalog.current_setting('transaction_read_only') OPERATOR(pg_catalog.=) 'on' THEN
        RETURN false;
    END IF;
    -- Not UPDATE: its search takes predicate locks, and so false 40001s under SERIALIZABLE.
    INSERT INTO ridethrough.slot AS s VALUES (v_id, 1, true, pg_catalog.clock_timestamp())
    ON CONFLICT (id) DO UPDATE SET n = s.n OPERATOR(pg_catalog.+) 1, touched = excluded.touched WHERE s.open
    RETURNING n INTO v_n;
    IF (v_n OPERATOR(pg_catalog.=) p_n) IS NOT TRUE
       OR v_n OPERATOR(pg_catalog.=) 1 AND NOT ridethrough.is_new_here(p_slot, p_ledger, p_timeline) THEN
        RAISE 'ridethrough: the slot is sealed, purged, out of step or made for another server'
            USING ERRCODE = 'RT001';
    END IF;
    -- A cancelled wait for the standby shows only as a WARNING, which must get through.
    IF pg_catalog.current_setting('client_min_messages') OPERATOR(pg_catalog.=) 'error' THEN
        PERFORM pg_catalog.set_config('client_min_messages', 'warning', true);
    END IF;
    RETURN true;
END $$;

-- Waits for a commit in flight, bars a late one, and returns the slot's final count (NULL: unknown).
-- It always writes, so its own COMMIT makes the verdict as durable as any commit.
CREATE FUNCTION ridethrough.seal(p_slot uuid, p_ledger text, p_timeline bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '2s' AS $$
DECLARE
    here record := ridethrough.hello();  -- behind a pooler, the client may have greeted another server
    v_n  bigint;
BEGIN
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN  -- its COMMIT would commit an unmarked body
        RAISE 'ridethrough: seal needs a transaction of its own' USING ERRCODE = '25001';
    ELSIF p_ledger IS DISTINCT FROM here.ledger THEN
        RETURN NULL;
    ELSIF (here.timeline >= p_timeline) IS NOT TRUE THEN
        RAISE 'ridethrough: this server is a standby or a former primary' USING ERRCODE = 'RT003';
    END IF;
    PERFORM ridethrough.insist();
    INSERT INTO ridethrough.slot AS s VALUES (ridethrough.row_id(p_slot), 0, false, clock_timestamp())
    ON CONFLICT (id) DO UPDATE SET open = false, touched = excluded.touched
    RETURNING n INTO v_n;
    IF v_n = 0 AND ridethrough.born(p_slot) < (SELECT last_value FROM ridethrough.horizon) THEN
        RETURN NULL;
    END IF;
    RETURN v_n;
END $$;

-- Each slot's count, for finding commits that a failover lost. NULL where a purge may have taken the row.
CREATE FUNCTION ridethrough.counts(p_slots uuid[]) RETURNS bigint[]
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(
        coalesce(s.n, CASE WHEN NOT h.is_called OR ridethrough.born(asked.slot) >= h.last_value THEN 0 END)
        ORDER BY asked.place)
    FROM ridethrough.horizon h, unnest(p_slots) WITH ORDINALITY AS asked (slot, place)
    LEFT JOIN ridethrough.slot s ON s.id = ridethrough.row_id(asked.slot)
$$;

-- Deletes slots that their owner will never ask about. A sealed one stays, to bar a late commit.
CREATE FUNCTION ridethrough.retire(p_slots uuid[]) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM ridethrough.slot
    WHERE open AND id = ANY (ARRAY(SELECT ridethrough.row_id(slot) FROM unnest(p_slots) AS slot))
$$;

-- Before a keyed function. state is new, replay, mismatch, or busy (running elsewhere, and not p_wait).
CREATE FUNCTION ridethrough.claim(p_scope bytea, p_key bytea, p_fingerprint bytea, p_seconds float8,
                                  p_wait boolean, OUT state text, OUT result bytea)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_owner name := ridethrough.caller();
    v_lock  bigint := hashtextextended(v_owner || '/' || encode(p_scope, 'hex') || '/' || encode(p_key, 'hex'), 0);
    v_held  boolean := true;
    v_now   timestamptz;
    seen    ridethrough.request;
BEGIN
    -- The primary key makes the function run once. This lock only lets a caller decline to wait.
    IF p_wait THEN
        PERFORM pg_advisory_xact_lock(v_lock);
    ELSE
        v_held := pg_try_advisory_xact_lock(v_lock);
    END IF;
    v_now := clock_timestamp();
    IF v_held THEN  -- raises 40001 if the winner committed after this transaction's snapshot
        INSERT INTO ridethrough.request AS r
        VALUES (v_owner, p_scope, p_key, p_fingerprint, NULL, v_now + make_interval(secs => p_seconds))
        ON CONFLICT (owner, scope, key) DO UPDATE
            SET fingerprint = excluded.fingerprint, result = NULL, expires = excluded.expires
            WHERE r.expires <= v_now;
        IF FOUND THEN
            state := 'new';
            result := convert_to(v_owner, 'UTF8');  -- for complete(): the function may take another role
            RETURN;
        END IF;
    END IF;
    SELECT * INTO seen FROM ridethrough.request r
    WHERE (r.owner, r.scope, r.key) = (v_owner, p_scope, p_key) AND r.expires > v_now;
    state := CASE WHEN seen.fingerprint <> p_fingerprint THEN 'mismatch'
                  WHEN seen.result IS NULL THEN 'busy' ELSE 'replay' END;
    IF state = 'replay' THEN  -- its marked COMMIT then waits until the standby has the first one too
        result := seen.result;
        PERFORM ridethrough.insist();
    END IF;
END $$;

-- After the function. Only this transaction's own claim can lack a result.
-- An upsert for the reason given in mark().
CREATE FUNCTION ridethrough.complete(p_owner bytea, p_scope bytea, p_key bytea, p_result bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_done boolean;
BEGIN
    INSERT INTO ridethrough.request AS r
    VALUES (convert_from(p_owner, 'UTF8'), p_scope, p_key, '', NULL, now())
    ON CONFLICT (owner, scope, key) DO UPDATE SET result = p_result WHERE r.result IS NULL
    RETURNING r.result IS NOT NULL INTO v_done;
    IF v_done IS NOT TRUE THEN
        RAISE 'ridethrough: the function rolled back the claim on its key' USING ERRCODE = 'RT002';
    END IF;
END $$;

-- Before a batch's chunk: move its position on if it is where the runner thinks, and say where it is.
-- The row stays locked, so that runners take turns. p_seconds is given with the last chunk.
CREATE FUNCTION ridethrough.advance(p_scope bytea, p_key bytea, p_from bigint, p_before bytea, p_to bigint,
                                    p_after bytea, p_seconds float8,
                                    OUT moved boolean, OUT done bigint, OUT digest bytea, OUT finished boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_owner name := ridethrough.caller();
    v_now   timestamptz := clock_timestamp();
BEGIN
    DELETE FROM ridethrough.batch b
    WHERE p_from = 0 AND (b.owner, b.scope, b.key) = (v_owner, p_scope, p_key) AND b.expires <= v_now;
    INSERT INTO ridethrough.batch AS b VALUES (v_owner, p_scope, p_key, 0, p_before, NULL)
    ON CONFLICT (owner, scope, key) DO UPDATE SET done = b.done
    RETURNING b.done, b.digest, b.expires IS NOT NULL INTO done, digest, finished;
    moved := (done, digest, finished) = (p_from, p_before, false);
    IF moved THEN
        UPDATE ridethrough.batch b
        SET done = p_to, digest = p_after, expires = v_now + make_interval(secs => p_seconds)
        WHERE (b.owner, b.scope, b.key) = (v_owner, p_scope, p_key);
    END IF;
END $$;

-- Deletes up to p_limit expired keys, and finished batches that have expired.
CREATE FUNCTION ridethrough.expire(p_limit int DEFAULT 5000) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM ridethrough.request WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ridethrough.request WHERE expires <= now()
        ORDER BY expires LIMIT p_limit FOR UPDATE SKIP LOCKED));
    DELETE FROM ridethrough.batch WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ridethrough.batch WHERE expires <= now() LIMIT p_limit FOR UPDATE SKIP LOCKED));
$$;

-- Deletes up to p_limit idle slots, and writes nothing if there are none. Call it in its own READ
-- COMMITTED transaction. It can turn a verdict into unknown, never into a wrong one.
CREATE FUNCTION ridethrough.purge(p_keep interval DEFAULT '7 days', p_limit int DEFAULT 5000) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_cut   timestamptz := clock_timestamp() - p_keep;
    v_ms    bigint := floor(extract(epoch FROM v_cut) * 1000);
    deleted bigint;
BEGIN
    IF (p_keep >= interval '1 day'
        OR p_keep >= interval '0' AND pg_has_role(session_user, current_user, 'MEMBER')) IS NOT TRUE THEN
        RAISE 'ridethrough: keep slots for a day or more (the owner may go down to 0)' USING ERRCODE = '22023';
    END IF;
    IF NOT EXISTS (SELECT FROM ridethrough.slot WHERE touched < v_cut)
       OR NOT pg_try_advisory_xact_lock(hashtextextended('ridethrough purge', 0)) THEN
        RETURN 0;  -- two at once could move the horizon back
    END IF;
    PERFORM setval('ridethrough.horizon', greatest(v_ms, last_value)) FROM ridethrough.horizon;
    DELETE FROM ridethrough.slot WHERE id = ANY (ARRAY(
        SELECT id FROM ridethrough.slot WHERE touched < v_cut AND ridethrough.born(id) < v_ms
        LIMIT p_limit FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END $$;

-- Writes go through the functions: undo what ALTER DEFAULT PRIVILEGES gave.
FOR stray IN SELECT DISTINCT c.oid::regclass AS rel, a.grantee FROM pg_class c, aclexplode(c.relacl) a
             WHERE c.relnamespace = 'ridethrough'::regnamespace AND a.grantee <> c.relowner LOOP
    EXECUTE format('REVOKE ALL ON %s FROM %s', stray.rel,
                   CASE stray.grantee WHEN 0 THEN 'PUBLIC' ELSE stray.grantee::regrole::text END);
END LOOP;
GRANT USAGE ON SCHEMA ridethrough TO PUBLIC;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA ridethrough TO PUBLIC;
-- These hold no secret, and any role's pg_dump that worked before must go on working.
GRANT SELECT ON ridethrough.slot, ridethrough.horizon TO PUBLIC;
-- These hold results, so they go only to roles that can read all the other tables or, in an empty
-- database, are due to.
FOR stray IN
    WITH theirs AS (
        SELECT c.oid FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
        WHERE c.relkind IN ('r', 'p') AND s.nspname !~ '^(pg_|information_schema$|ridethrough$)'
          AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.objid = c.oid AND d.deptype = 'e'))
    SELECT r.rolname FROM pg_roles r
    WHERE NOT r.rolsuper AND r.rolname !~ '^pg_' AND coalesce(
        (SELECT bool_and(has_table_privilege(r.oid, t.oid, 'SELECT')) FROM theirs t),
        EXISTS (SELECT FROM pg_default_acl d, aclexplode(d.defaclacl) a
                WHERE d.defaclobjtype = 'r' AND a.grantee = r.oid AND a.privilege_type = 'SELECT'))
LOOP
    EXECUTE format('GRANT SELECT ON ridethrough.request, ridethrough.batch TO %I', stray.rolname);
END LOOP;
END $install$
