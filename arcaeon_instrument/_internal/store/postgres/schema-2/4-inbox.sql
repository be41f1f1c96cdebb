-- The receivers' inbox. A receiver claims the traces that it works on, and holds no lock meanwhile. If it
-- falls silent, another receiver deletes its claim. Nothing that it writes under that claim succeeds then.

-- This claims all of these traces, and returns true, or claims none.
CREATE FUNCTION arcaeon.claim(new_id uuid, wanted text[], silence interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    in_the_way uuid[];
BEGIN
    PERFORM arcaeon.lock('inbox');
    -- A crash that loses a claim only makes its writes fail, so nobody has to wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    in_the_way := ARRAY(
        SELECT DISTINCT id FROM arcaeon.claims, unnest(traces) AS trace
        WHERE id <> new_id AND trace IN (SELECT unnest(wanted)));
    -- A claim whose row is locked is in the middle of a write, which has to end first.
    DELETE FROM arcaeon.claims WHERE id IN (
        SELECT id FROM arcaeon.claims
        WHERE seen < clock_timestamp() - CASE WHEN id = ANY (in_the_way) THEN silence ELSE '1 hour' END
        FOR UPDATE SKIP LOCKED);
    IF EXISTS (SELECT FROM arcaeon.claims WHERE id = ANY (in_the_way)) THEN
        RETURN false;
    END IF;
    INSERT INTO arcaeon.claims VALUES (new_id, wanted, clock_timestamp()) ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

-- This raises if one of these claims is gone. Otherwise it keeps them until the transaction ends.
CREATE FUNCTION arcaeon.keep_claims(needed uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT needed <@ ARRAY(SELECT id FROM arcaeon.claims WHERE id = ANY (needed) FOR KEY SHARE) THEN
        RAISE 'this process has lost its claim on some traces in the inbox'
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
END $$;

-- This removes the parcels that were taken, adds the new ones, and ends the claims.
CREATE PROCEDURE arcaeon.change_inbox(
    own_claims uuid[], taken bigint[],
    traces text[], dues double precision[], are_rooted boolean[], sizes bigint[], spans bytea[]
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM arcaeon.keep_claims(own_claims), set_config('arcaeon.knows_claims', 'on', true);
    DELETE FROM arcaeon.parcels WHERE number = ANY (taken);
    INSERT INTO arcaeon.parcels (trace, due, is_rooted, held, notes)
        SELECT * FROM unnest(traces, dues, are_rooted, sizes, spans);
    DELETE FROM arcaeon.claims WHERE id = ANY (own_claims);
    COMMIT;
END $$;

-- A receiver for schema 1 knows nothing of claims, so it could record a call a second time.
CREATE FUNCTION arcaeon.refuse_old_receiver() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the inbox of this database needs release 0.4.0 or later; upgrade this host'
        USING ERRCODE = 'object_not_in_prerequisite_state';
END $$;

CREATE TRIGGER refuse_old_receiver BEFORE INSERT OR DELETE ON arcaeon.parcels
    WHEN (current_setting('arcaeon.knows_claims', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION arcaeon.refuse_old_receiver();
