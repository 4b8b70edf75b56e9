-- The ridethrough ledger for MySQL and MariaDB, format 1. Times are milliseconds since 1970.
-- Running it again changes nothing. The row at the end is written last, so it shows that all is there.

-- The server's replication applier finds rows by their primary key, and a seal changes that. So a commit
-- that was still in a relay log when it was sealed stops the applier, instead of being applied after all.
CREATE TABLE IF NOT EXISTS ridethrough_slot (
    id      BINARY(16) NOT NULL,  -- 48 bits of server time, then 80 random bits
    is_open TINYINT NOT NULL,
    n       BIGINT NOT NULL,      -- commits made on this slot
    touched BIGINT NOT NULL,
    PRIMARY KEY (id, is_open),
    UNIQUE KEY (id)
) ENGINE = InnoDB;

-- Binary columns: a collation would take 'a', 'A' and 'a ' for one key. result is MessagePack.
CREATE TABLE IF NOT EXISTS ridethrough_request (
    owner       VARBINARY(512) NOT NULL,
    scope       VARBINARY(1020) NOT NULL,
    name        VARBINARY(1020) NOT NULL,
    fingerprint VARBINARY(64) NOT NULL,
    result      MEDIUMBLOB,
    expires     BIGINT NOT NULL,
    turn        VARBINARY(12) NOT NULL,
    PRIMARY KEY (owner, scope, name),
    KEY (expires)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS ridethrough_batch (
    owner   VARBINARY(512) NOT NULL,
    scope   VARBINARY(1020) NOT NULL,
    name    VARBINARY(1020) NOT NULL,
    done    BIGINT NOT NULL,
    digest  VARBINARY(64) NOT NULL,  -- of the function's name and the items done
    expires BIGINT,                  -- NULL until it has finished
    turn    VARBINARY(12) NOT NULL,
    PRIMARY KEY (owner, scope, name),
    KEY (expires)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS ridethrough_ledger (
    one        TINYINT NOT NULL PRIMARY KEY,
    format     INT NOT NULL,
    ledger     VARBINARY(36) NOT NULL,
    horizon    BIGINT NOT NULL,  -- a slot born before this may have been purged
    timeline   BIGINT NOT NULL,
    primary_id BIGINT NOT NULL   -- the server_id that the timeline belongs to
) ENGINE = InnoDB;

SET @ridethrough_ledger = UUID(), @ridethrough_server = @@server_id;

INSERT INTO ridethrough_ledger
VALUES (1, 1, @ridethrough_ledger, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000, 1,
        @ridethrough_server)
ON DUPLICATE KEY UPDATE one = 1;
