-- Schema 1. Databases exist in this form, so it never changes: a later file makes each change.
--
-- A table of lines stands for a set of files. `start` is the offset that a line would have in its file, so
-- that an export to a folder has the same bytes.
CREATE SCHEMA IF NOT EXISTS arcaeon;

CREATE TABLE arcaeon.store (version integer NOT NULL, id text NOT NULL, subject_key text);
CREATE TABLE arcaeon.ledgers (namespace text, generation integer, PRIMARY KEY (namespace, generation));

-- The columns after `text` repeat parts of it, for searching. They are never evidence.
CREATE TABLE arcaeon.entries (
    namespace text COLLATE "C", generation integer, start bigint, line bigint NOT NULL, text bytea NOT NULL,
    op text COLLATE "C", id text COLLATE "C", run text COLLATE "C", at text COLLATE "C",
    tool text, status text, subject text COLLATE "C", principal text,
    PRIMARY KEY (namespace, generation, start)
);
CREATE INDEX by_id ON arcaeon.entries (id);
CREATE INDEX by_time ON arcaeon.entries (op, at);
CREATE INDEX by_subject ON arcaeon.entries (subject, op, at) WHERE subject IS NOT NULL;
CREATE INDEX by_run ON arcaeon.entries (run, at) WHERE run IS NOT NULL;

CREATE TABLE arcaeon.content (
    namespace text COLLATE "C", day text COLLATE "C", start bigint, text bytea NOT NULL,
    PRIMARY KEY (namespace, day, start)
);
CREATE TABLE arcaeon.checkpoints (
    namespace text COLLATE "C", generation integer, start bigint, text bytea NOT NULL,
    PRIMARY KEY (namespace, generation, start)
);

-- This is the inbox: spans that wait for the rest of their trace.
CREATE TABLE arcaeon.parcels (
    number bigint GENERATED ALWAYS AS IDENTITY,
    trace text COLLATE "C", due double precision, is_rooted boolean, held bigint, notes bytea
);
CREATE INDEX ON arcaeon.parcels (trace);
CREATE INDEX ON arcaeon.parcels (due);
CREATE INDEX ON arcaeon.parcels (held) WHERE held > 0;

-- These are the heartbeats of the processes that have started runs.
CREATE TABLE arcaeon.owners (name text PRIMARY KEY, seen timestamptz NOT NULL);

-- Each of these holds one collection of key-value data, so that a role can be given one without the others.
CREATE TABLE arcaeon.shelf_days (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_openings (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_spool (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_access (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_hooks (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_pauses (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_policies (name text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE arcaeon.shelf_erasures (name text PRIMARY KEY, data bytea NOT NULL);

-- This locks a namespace until the transaction ends, and returns where its next row and envelope go.
CREATE FUNCTION arcaeon.tip(
    of_namespace text, of_day text,
    OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea, OUT content_size bigint
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('arcaeon ledger ' || lower(of_namespace), 0));
    SELECT coalesce(max(generation), 0) INTO newest FROM arcaeon.ledgers WHERE namespace = of_namespace;
    SELECT start + length(text) + 1, line, text INTO size, lines, last_row FROM arcaeon.entries
        WHERE namespace = of_namespace AND generation = newest ORDER BY start DESC LIMIT 1;
    SELECT start + length(text) + 1 INTO content_size FROM arcaeon.content
        WHERE namespace = of_namespace AND day = of_day ORDER BY start DESC LIMIT 1;
    size := coalesce(size, 0);
    lines := coalesce(lines, 0);
    content_size := coalesce(content_size, 0);
END $$;

-- Schema 2 replaces the two functions below.
CREATE FUNCTION arcaeon.append(
    of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint,
    new_rows bytea, row_places jsonb, envelopes bytea, envelope_places jsonb, fences jsonb
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tip record;
BEGIN
    tip := arcaeon.tip(of_namespace, of_day);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF fences <> '[]' THEN
        IF EXISTS (SELECT FROM jsonb_array_elements_text(fences) AS fence
                   WHERE pg_xact_status(fence::xid8) IS DISTINCT FROM 'in progress') THEN
            RAISE 'the turn at the inbox was lost' USING ERRCODE = 'object_not_in_prerequisite_state';
        END IF;
    END IF;
    IF of_generation > tip.newest AND at_size = 0 THEN
        IF EXISTS (SELECT FROM arcaeon.ledgers
                   WHERE lower(namespace) = lower(of_namespace) AND namespace <> of_namespace) THEN
            RAISE 'the namespace differs only in case from one that exists' USING ERRCODE = 'invalid_name';
        END IF;
        INSERT INTO arcaeon.ledgers VALUES (of_namespace, of_generation);
        tip.lines := 0;
    ELSIF (of_generation, at_size, at_content_size) <> (tip.newest, tip.size, tip.content_size) THEN
        RETURN false;
    END IF;
    INSERT INTO arcaeon.entries
        SELECT of_namespace, of_generation, at_size + abs((place->0)::integer), tip.lines + number,
            substring(new_rows FROM (place->0)::integer + 1 FOR (place->1)::integer),
            place->>2, place->>3, place->>4, place->>5, place->>6, place->>7, place->>8, place->>9
        FROM jsonb_array_elements(row_places) WITH ORDINALITY AS each (place, number);
    INSERT INTO arcaeon.content
        SELECT of_namespace, of_day, at_content_size + abs((place->0)::integer),
            substring(envelopes FROM (place->0)::integer + 1 FOR (place->1)::integer)
        FROM jsonb_array_elements(envelope_places) AS place;
    RETURN true;
END $$;

CREATE FUNCTION arcaeon.claim_subject_key(fingerprint text)
RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE arcaeon.store SET subject_key = coalesce(subject_key, fingerprint) RETURNING subject_key
$$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA arcaeon FROM PUBLIC;
