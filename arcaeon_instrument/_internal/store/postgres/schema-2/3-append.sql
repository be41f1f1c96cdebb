-- Appending. A client sends rows that have no position yet, and the database gives each one its place and
-- its chain value. So a namespace is locked only while the server works, and never while it waits for a
-- client or for the disk.

-- This locks a namespace until the transaction ends, if the user may append to it.
CREATE FUNCTION arcaeon.lock_namespace(of_namespace text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- At a stricter level, the caller could miss rows that were committed before it got the lock.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'an append needs the isolation level READ COMMITTED' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    IF NOT arcaeon.is_administrator() THEN
        -- An agent that leaves its transaction open loses the lock, unless it changes this setting again.
        PERFORM set_config('idle_in_transaction_session_timeout', '2s', true) WHERE NOT EXISTS (
            SELECT FROM arcaeon.limits WHERE agent = session_user AND NOT of_namespace LIKE ANY (patterns));
        IF NOT FOUND THEN
            RAISE 'the user % may not use the namespace %', session_user, of_namespace
                USING ERRCODE = 'insufficient_privilege', HINT = '`database limit` sets its namespaces';
        END IF;
    END IF;
    RETURN arcaeon.lock('ledger ' || lower(of_namespace));
END $$;

-- This returns where a namespace's content of a day ends, even if that day has been erased.
CREATE FUNCTION arcaeon.end_of_content(of_namespace text, of_day text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    size bigint;
BEGIN
    SELECT start + length(text) + 1 INTO size FROM arcaeon.content
        WHERE namespace = of_namespace AND day = of_day ORDER BY start DESC LIMIT 1;
    IF FOUND THEN
        RETURN size;
    END IF;
    SELECT convert_from(data, 'UTF8')::bigint INTO size FROM arcaeon.shelf_day_ends
        WHERE name = of_namespace || '.' || of_day;
    RETURN coalesce(size, 0);
END $$;

-- This returns a namespace's newest generation, and where that ends.
CREATE FUNCTION arcaeon.end_of_ledger(
    of_namespace text, OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea
) LANGUAGE plpgsql AS $$
BEGIN
    SELECT coalesce(max(generation), 0) INTO newest FROM arcaeon.ledgers WHERE namespace = of_namespace;
    SELECT start + length(text) + 1, line, text INTO size, lines, last_row FROM arcaeon.entries
        WHERE namespace = of_namespace AND generation = newest ORDER BY start DESC LIMIT 1;
    size := coalesce(size, 0);
    lines := coalesce(lines, 0);
END $$;

-- This returns the chain value that a stored line ends with, or NULL if it does not end with one.
CREATE FUNCTION arcaeon.chain_at_end(line bytea) RETURNS bytea LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN substr(line, length(line) - 45, 12) = ', "chain": "'::bytea
        THEN substr(line, length(line) - 33, 32) END;

-- This starts a generation and returns true, unless another writer has been quicker. It raises unless `rows`
-- is a first row that the user may write.
CREATE FUNCTION arcaeon.add_ledger(of_namespace text, of_generation integer, rows jsonb[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    tip CONSTANT record := arcaeon.end_of_ledger(of_namespace);
BEGIN
    IF (
        of_namespace ~ '^[A-Za-z0-9][A-Za-z0-9._-]*$' AND length(of_namespace) <= 64
        AND of_generation BETWEEN 1 AND 999999999 AND cardinality(rows) = 1
    ) IS NOT TRUE THEN
        RAISE 'a new ledger needs a valid name, and one first row' USING ERRCODE = 'invalid_parameter_value';
    ELSIF of_generation <= tip.newest THEN
        RETURN false;
    ELSIF NOT arcaeon.is_administrator() THEN
        PERFORM arcaeon.check_opening(
            of_namespace, of_generation, rows[1], tip.newest, tip.size, tip.last_row);
    END IF;
    IF tip.newest = 0 AND EXISTS (SELECT FROM arcaeon.ledgers WHERE lower(namespace) = lower(of_namespace))
    THEN
        RAISE 'the namespace differs only in case from one that exists' USING ERRCODE = 'invalid_name';
    END IF;
    INSERT INTO arcaeon.ledgers VALUES (of_namespace, of_generation);
    RETURN true;
END $$;

-- This returns whether the envelopes may be stored, and if so adds their new data keys to the keyring.
-- A plain envelope is refused once the store has a public key, and an encrypted one once its key is closed.
CREATE FUNCTION arcaeon.accept_keys(of_namespace text, of_day text, envelopes bytea[], new_keys json)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    envelope bytea;
    key_id text;
    accepted text[] := '{}';
    new_ids text[];
    public_key text;
BEGIN
    IF new_keys IS NOT NULL THEN
        -- The lock makes a rotation wait, so that it finds these keys and wraps them anew.
        SELECT keys[1] INTO public_key FROM arcaeon.public_keys FOR SHARE;
        SELECT array_agg(id) INTO new_ids FROM json_to_recordset(new_keys) AS (id text, wrapped_to text)
            HAVING bool_and((wrapped_to = public_key AND id ~ '^[0-9a-f]{32}$') IS TRUE);
        IF new_ids IS NULL THEN
            RETURN false;
        END IF;
        accepted := new_ids;
    END IF;
    FOREACH envelope IN ARRAY envelopes LOOP
        key_id := coalesce(arcaeon.key_of(envelope), 'plain');
        CONTINUE WHEN key_id = ANY (accepted);
        IF key_id = 'plain' THEN
            PERFORM FROM arcaeon.public_keys WHERE keys = '{}';
        ELSE
            PERFORM FROM arcaeon.keyring
                WHERE namespace = of_namespace AND day = of_day AND id = key_id AND NOT is_closed;
        END IF;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        accepted := array_append(accepted, key_id);
    END LOOP;
    IF new_keys IS NOT NULL THEN
        INSERT INTO arcaeon.keyring
            SELECT of_namespace, of_day, id, subjects, wrapped_to, decode(wrapped, 'base64')
            FROM json_to_recordset(new_keys) AS (id text, subjects text[], wrapped_to text, wrapped text);
    END IF;
    RETURN true;
END $$;

-- This is the only way to add rows. Each body is a row without its chain value. One that binds an envelope
-- gives that envelope's offset as 0, and the envelopes come in the order of their rows.
--
-- The client has seen `known_size` bytes of the generation, and gives 0 to start it. If that generation is
-- not the newest, or is shorter, closed or damaged, this adds no row and returns no size. It does the same if
-- an envelope is not encrypted as the store now requires. Otherwise it returns the ledger's new size, and the
-- rows as they are stored. Each of `needed_claims` must still exist.
CREATE FUNCTION arcaeon.chain_rows(
    of_namespace text, of_generation integer, known_size bigint, of_day text,
    bodies bytea[], envelopes bytea[], new_keys json, this_attempt uuid, needed_claims uuid[],
    OUT size bigint, OUT lines bytea[]
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
-- A client that waits longer has to ask again, so that one locked namespace cannot keep its connections.
SET lock_timeout = '1s' SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_opening CONSTANT boolean := known_size = 0;
    body bytea;
    parsed jsonb[];
    is_locked boolean;
    last_line bigint;
    chain bytea;
    starts bigint[];
    content_size bigint;
    content_starts bigint[] := '{}';
BEGIN
    -- 1. Check all that does not depend on the ledger, before anyone has to wait for it.
    IF NOT arcaeon.is_administrator() THEN
        PERFORM arcaeon.check_rows(bodies, envelopes, of_day, is_opening);
    END IF;
    FOREACH body IN ARRAY bodies LOOP
        parsed := array_append(parsed, arcaeon.parsed(convert_from(body, 'UTF8')));
    END LOOP;

    -- 2. Take the lock, and see whether the rows may follow the ledger's end.
    is_locked := arcaeon.lock_namespace(of_namespace);
    IF needed_claims IS NOT NULL THEN
        PERFORM arcaeon.keep_claims(needed_claims);
    END IF;
    IF is_opening THEN
        IF envelopes <> '{}' OR NOT arcaeon.add_ledger(of_namespace, of_generation, parsed) THEN
            RETURN;
        END IF;
        SELECT 0, 0, 'genesis'::bytea INTO size, last_line, chain;
    ELSE
        -- This is one statement, because starting a statement takes longer than running it.
        SELECT start + length(text) + 1, line,
                CASE WHEN op IS DISTINCT FROM 'ledger.close' THEN arcaeon.chain_at_end(text) END,
                (SELECT start + length(text) + 1 FROM arcaeon.content
                    WHERE namespace = of_namespace AND day = of_day ORDER BY start DESC LIMIT 1)
            INTO size, last_line, chain, content_size FROM arcaeon.entries
            WHERE namespace = of_namespace AND generation = of_generation
                AND NOT EXISTS (
                    SELECT FROM arcaeon.ledgers WHERE namespace = of_namespace AND generation > of_generation)
                AND NOT EXISTS (SELECT FROM arcaeon.withdrawn WHERE attempt = this_attempt)
            ORDER BY start DESC LIMIT 1;
        IF chain IS NULL OR size < known_size
            OR NOT arcaeon.accept_keys(of_namespace, of_day, envelopes, new_keys)
        THEN
            size := NULL;
            RETURN;
        END IF;
    END IF;

    -- 3. Place each envelope, and chain each row, as `entries.encode_entries` does.
    content_size := coalesce(content_size, arcaeon.end_of_content(of_namespace, of_day));
    FOREACH body IN ARRAY bodies LOOP
        IF arcaeon.binds_an_envelope(body) THEN
            body := overlay(
                body PLACING content_size::text::bytea FROM position('"offset": 0}' IN body) + 10 FOR 1);
            content_starts := array_append(content_starts, content_size);
            content_size := content_size + length(envelopes[cardinality(content_starts)]) + 1;
        END IF;
        chain := encode(substr(sha256(chain || body), 1, 16), 'hex')::bytea;
        body := substr(body, 1, length(body) - 1) || ', "chain": "'::bytea || chain || '"}'::bytea;
        lines := array_append(lines, body);
        starts := array_append(starts, size);
        size := size + length(body) + 1;
    END LOOP;

    -- 4. Store them. The search columns are those of `queries.columns_of`.
    WITH stored_envelopes AS (
        INSERT INTO arcaeon.content SELECT of_namespace, of_day, unnest(content_starts), unnest(envelopes)
    )
    INSERT INTO arcaeon.entries
        SELECT of_namespace, of_generation, start, last_line + number, line,
            fields->>'op',
            coalesce(nullif(fields->>'call', ''), fields->>'run'),
            CASE WHEN fields->>'op' = 'tool.start' THEN fields->>'run' END,
            coalesce(nullif(fields->>'at', ''), fields->>'ts'),
            fields->>'tool',
            fields->>'status',
            fields->>'subject',
            fields->'authority'->>'principal'
        FROM (
            SELECT unnest(starts), generate_subscripts(starts, 1), unnest(lines), unnest(parsed)
        ) AS each (start, number, line, fields);
END $$;

-- This is what clients call. It answers once the rows are durable. A procedure that commits cannot have its
-- owner's rights, so the work is done by `chain_rows`.
CREATE PROCEDURE arcaeon.append_rows(
    of_namespace text, of_generation integer, known_size bigint, of_day text,
    bodies bytea[], envelopes bytea[], new_keys json, this_attempt uuid, needed_claims uuid[],
    OUT size bigint, OUT lines bytea[]
) LANGUAGE plpgsql AS $$
DECLARE
    added record;
    ignored text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    added := arcaeon.chain_rows(
        of_namespace, of_generation, known_size, of_day,
        bodies, envelopes, new_keys, this_attempt, needed_claims);
    size := added.size;
    lines := added.lines;
    -- This commit releases the lock without waiting for the disk.
    ignored := set_config('synchronous_commit', 'off', true);
    COMMIT;
    -- The commit at the end of the call waits instead. The write-ahead log is written and replicated in
    -- order, so that covers the rows too. It needs the message, because a commit of nothing never waits.
    IF current_setting('synchronous_commit') = 'off' THEN
        ignored := set_config('synchronous_commit', 'on', true);
    END IF;
    ignored := pg_logical_emit_message(true, 'arcaeon', '');
END $$;

-- After this has committed, the attempt is either stored and durable, or it never will be stored.
CREATE FUNCTION arcaeon.withdraw(of_namespace text, this_attempt uuid) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
BEGIN
    PERFORM arcaeon.lock_namespace(of_namespace);
    INSERT INTO arcaeon.withdrawn VALUES (this_attempt) ON CONFLICT DO NOTHING;
END $$;

-- The first host with a subject key decides which key the store has, and this returns that key's fingerprint.
-- Hosts with another key are refused from then on, so an agent may decide only while there are no ledgers.
CREATE OR REPLACE FUNCTION arcaeon.claim_subject_key(fingerprint text)
RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE arcaeon.store SET subject_key = fingerprint
        WHERE subject_key IS NULL
            AND (arcaeon.is_administrator() OR NOT EXISTS (SELECT FROM arcaeon.ledgers));
    SELECT subject_key FROM arcaeon.store;
$$;

-- Clients for schema 1 -------------------------------------------------------------------------------------
--
-- They chain their own rows, and call the two functions below. That lets a fleet upgrade one host at a time.

-- They would take encrypted content for damage, so they are refused once the store has a public key.
CREATE FUNCTION arcaeon.refuse_schema_1() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE arcaeon.store SET version = 2 WHERE version < 2;
    RETURN NULL;
END $$;

CREATE TRIGGER refuse_schema_1 AFTER UPDATE ON arcaeon.public_keys
    FOR EACH ROW WHEN (NEW.keys <> '{}') EXECUTE FUNCTION arcaeon.refuse_schema_1();

CREATE OR REPLACE FUNCTION arcaeon.tip(
    of_namespace text, of_day text,
    OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea, OUT content_size bigint
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A call that began before the migration has only this lock.
    PERFORM pg_advisory_xact_lock(hashtextextended('arcaeon ledger ' || lower(of_namespace), 0));
    PERFORM arcaeon.lock_namespace(of_namespace);
    SELECT * INTO newest, size, lines, last_row FROM arcaeon.end_of_ledger(of_namespace);
    content_size := arcaeon.end_of_content(of_namespace, of_day);
END $$;

CREATE FUNCTION arcaeon.lines_in(data bytea) RETURNS bytea[] LANGUAGE sql STABLE
    RETURN ARRAY(
        SELECT convert_to(line, 'UTF8')
        FROM unnest(trim_array(string_to_array(convert_from(data, 'UTF8') || '.', E'\n'), 1)) AS line);

-- This takes the positions out of the rows, has them chained again, and refuses them unless they come out
-- the same. It returns false if the ledger does not end where the client expects.
CREATE OR REPLACE FUNCTION arcaeon.append(
    of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint,
    new_rows bytea, row_places jsonb, envelopes bytea, envelope_places jsonb, fences jsonb
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given CONSTANT bytea[] := arcaeon.lines_in(new_rows);
    tip record := arcaeon.tip(of_namespace, of_day);
    added record;
BEGIN
    IF (SELECT version FROM arcaeon.store) > 1 THEN
        RAISE 'this store encrypts its content, which needs release 0.4.0 or later; upgrade this host'
            USING ERRCODE = 'object_not_in_prerequisite_state';
    ELSIF at_content_size IS DISTINCT FROM tip.content_size OR at_size NOT IN (0, tip.size) THEN
        -- A client that read the end earlier in this transaction did so before the migration. It tries again.
        IF statement_timestamp() <> transaction_timestamp() THEN
            RAISE 'the schema has just changed' USING ERRCODE = 'serialization_failure';
        END IF;
        RETURN false;
    END IF;
    added := arcaeon.chain_rows(
        of_namespace, of_generation, at_size, of_day,
        ARRAY(
            SELECT convert_to(regexp_replace(
                left(convert_from(line, 'UTF8'), -46), '^([{]"artefact": [^}]*"offset": )[0-9]+',
                E'\\10'  -- This is the first group, and then a zero.
            ) || '}', 'UTF8')
            FROM unnest(given) AS line),
        arcaeon.lines_in(envelopes), NULL, NULL, NULL);
    IF added.lines <> given THEN
        RAISE 'a row was refused, because it does not continue the hash chain or bind its envelope'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
    RETURN added.size IS NOT NULL;
END $$;
