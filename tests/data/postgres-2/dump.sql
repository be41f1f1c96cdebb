SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA arcaeon;
CREATE FUNCTION arcaeon.accept_keys(of_namespace text, of_day text, envelopes bytea[], new_keys json) RETURNS boolean
    LANGUAGE plpgsql
    AS $_$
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
END $_$;
CREATE FUNCTION arcaeon.add_ledger(of_namespace text, of_generation integer, rows jsonb[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $_$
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
END $_$;
CREATE FUNCTION arcaeon.allowed_namespaces() RETURNS text[]
    LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    RETURN coalesce((SELECT patterns FROM arcaeon.limits WHERE agent = session_user), '{%}');
END $$;
CREATE FUNCTION arcaeon.append(of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint, new_rows bytea, row_places jsonb, envelopes bytea, envelope_places jsonb, fences jsonb) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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
CREATE PROCEDURE arcaeon.append_rows(IN of_namespace text, IN of_generation integer, IN known_size bigint, IN of_day text, IN bodies bytea[], IN envelopes bytea[], IN new_keys json, IN this_attempt uuid, IN needed_claims uuid[], OUT size bigint, OUT lines bytea[])
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION arcaeon.binding(ts text, digest text, size bigint) RETURNS text
    LANGUAGE sql STABLE
    RETURN format('{"artefact": {"bound_at": "%1$s", "digest": "sha256:raw-bytes:v1:%2$s", "recipe": "sha256:raw-bytes:v1", "source_meta": {"content_length": %3$s, "day": "%4$s", "kind": "envelope", "offset": 0}, "subject": {"digest": {"sha256": "%2$s"}, "name": null}}, '::text, ts, digest, size, "left"(ts, 10));
CREATE FUNCTION arcaeon.binds_an_envelope(body bytea) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (substr(body, 1, 13) = '\x7b226172746566616374223a20'::bytea);
CREATE FUNCTION arcaeon.caller() RETURNS name
    LANGUAGE sql STABLE
    RETURN COALESCE((NULLIF(current_setting('role'::text), 'none'::text))::name, SESSION_USER);
CREATE FUNCTION arcaeon.chain_at_end(line bytea) RETURNS bytea
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (substr(line, (length(line) - 45), 12) = '\x2c2022636861696e223a2022'::bytea) THEN substr(line, (length(line) - 33), 32) ELSE NULL::bytea END;
CREATE FUNCTION arcaeon.chain_rows(of_namespace text, of_generation integer, known_size bigint, of_day text, bodies bytea[], envelopes bytea[], new_keys json, this_attempt uuid, needed_claims uuid[], OUT size bigint, OUT lines bytea[]) RETURNS record
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET lock_timeout TO '1s'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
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
CREATE PROCEDURE arcaeon.change_inbox(IN own_claims uuid[], IN taken bigint[], IN traces text[], IN dues double precision[], IN are_rooted boolean[], IN sizes bigint[], IN spans bytea[])
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM arcaeon.keep_claims(own_claims), set_config('arcaeon.knows_claims', 'on', true);
    DELETE FROM arcaeon.parcels WHERE number = ANY (taken);
    INSERT INTO arcaeon.parcels (trace, due, is_rooted, held, notes)
        SELECT * FROM unnest(traces, dues, are_rooted, sizes, spans);
    DELETE FROM arcaeon.claims WHERE id = ANY (own_claims);
    COMMIT;
END $$;
CREATE FUNCTION arcaeon.check_opening(of_namespace text, of_generation integer, opening jsonb, newest integer, size bigint, last_line bytea) RETURNS void
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    last_row CONSTANT jsonb := arcaeon.stored_row(last_line);
    store arcaeon.store;
    expected jsonb;
    signed_size bigint;
    is_previous_known boolean;
    reason text;
BEGIN
    SELECT * INTO store FROM arcaeon.store;
    expected := jsonb_build_object(
        'op', 'ledger.open', 'format', CASE WHEN opening->'format' = '1' THEN 1 ELSE 2 END, 'store', store.id,
        'namespace', of_namespace, 'generation', newest + 1,
        'subject_key', CASE WHEN opening->>'subject_key' IS NOT NULL
            THEN coalesce(store.subject_key, opening->>'subject_key') END);
    IF newest > 0 THEN
        SELECT max((record->>'length')::bigint), bool_or(record->'checkpoint' = opening->'previous')
            INTO signed_size, is_previous_known
            FROM (
                SELECT arcaeon.stored_row(text) AS record FROM arcaeon.checkpoints
                WHERE namespace = of_namespace AND generation = newest ORDER BY start DESC LIMIT 100
            ) AS recent;
        reason := CASE
            WHEN size = 0 THEN 'missing'
            WHEN last_row IS NULL OR arcaeon.chain_at_end(last_line) IS NULL OR size < signed_size
                THEN 'damaged'
            WHEN last_row->>'op' = 'ledger.close' THEN 'rotated'
        END;
        expected := expected || jsonb_build_object(
            'reason', reason, 'previous', CASE WHEN is_previous_known THEN opening->'previous' END);
    END IF;
    IF of_generation <> newest + 1 OR (newest > 0 AND reason IS NULL) THEN
        RAISE 'an agent may not start generation % of %', of_generation, of_namespace
            USING ERRCODE = 'insufficient_privilege';
    ELSIF (opening - 'ts')::text <> expected::text THEN
        RAISE 'the first row does not describe this ledger' USING ERRCODE = 'invalid_parameter_value';
    -- Sealing starts on the day of the oldest first row, and `verify --since` goes by these times too.
    ELSIF abs(extract(epoch FROM (opening->>'ts')::timestamptz - now())) > 86400 THEN
        RAISE 'no ledger was started, because the clocks of this host and the database differ by over a day'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;
CREATE FUNCTION arcaeon.check_rows(bodies bytea[], envelopes bytea[], of_day text, is_opening boolean) RETURNS void
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    ordinary CONSTANT text[] :=
        '{tool.start, tool.end, tool.context, decision, policy, gap, run.start, run.usage, run.end}';
    -- Readers compute with these fields. Each is null, or else a string, an object or a whole number.
    wrong_type CONSTANT text :=
        '"(?:agent|at|call|digest|owner|parent|principal|reason|resumes|run|since|source|status|subject|tool'
        '|until|verdict|via)": [^"n]'
        '|"(?:authority|policy|record)": [^{n]'
        '|"calls": (?:[^0-9n]|[0-9]+[.e])';
    bytes bytea;
    body text;
    ts text;
    envelope bytea;
    digest text;
    binding bytea;
    bound integer := 0;
    fields jsonb;
    fault text;
BEGIN
    IF (
        cardinality(bodies) > 0 AND array_position(bodies, NULL) IS NULL AND is_opening IS NOT NULL
        AND to_char(of_day::date, 'YYYY-MM-DD') = of_day
    ) IS NOT TRUE THEN
        RAISE 'an append needs a size, a date, and at least one row'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    FOREACH bytes IN ARRAY bodies LOOP
        ts := NULL;
        IF arcaeon.binds_an_envelope(bytes) THEN
            bound := bound + 1;
            ts := convert_from(substr(bytes, 28, 27), 'UTF8');
            envelope := envelopes[bound];
            -- Only a reader with the content key can check the digest that an encrypted line gives.
            digest := CASE WHEN arcaeon.key_of(envelope) IS NULL THEN encode(sha256(envelope), 'hex')
                ELSE substring(encode(substr(envelope, 41, 77), 'escape') FROM '^","digest":"([0-9a-f]*)"$')
            END;
            binding := convert_to(arcaeon.binding(ts, digest, length(envelope)), 'UTF8');
            IF digest IS NULL OR substr(bytes, 1, length(binding)) <> binding
                OR position(E'\n' IN envelope) > 0
            THEN
                fault := 'does not bind its envelope';
                EXIT;
            END IF;
            bytes := '{"artefact": 0, '::bytea || substr(bytes, length(binding) + 1);
        END IF;
        body := convert_from(bytes, 'UTF8');
        fields := arcaeon.parsed(body);
        IF (CASE WHEN is_opening THEN fields->>'op' = 'ledger.open' ELSE fields->>'op' = ANY (ordinary) END)
            IS NOT TRUE
        THEN
            RAISE 'an agent may not write a row whose op is %', left(coalesce(fields->>'op', 'missing'), 40)
                USING ERRCODE = 'insufficient_privilege';
        END IF;
        fault := CASE
            -- Python reads no integer of more than 4,300 digits, and the format allows 256 levels.
            WHEN length(bytes) > 400 AND (
                length(bytes) > 63 << 20 OR fields @? 'strict $.**{200}'
                OR fields @? 'strict $.** ? (@ > 1e4000 || @ < -1e4000)'
            ) THEN 'is too large, or too deeply nested'
            WHEN fields ? 'chain' OR NOT arcaeon.is_canonical(body) THEN 'is not canonical JSON'
            WHEN body ~ wrong_type THEN 'has a field of the wrong type'
            WHEN fields->>'op' = 'run.end' AND NOT arcaeon.holds_its_leaf(body, fields)
                THEN 'ends a run with a record that does not match its leaf'
            WHEN fields ? 'artefact' AND ts IS NULL THEN 'has an artefact that is not an envelope'
            WHEN (
                fields->>'ts' = coalesce(ts, fields->>'ts') AND starts_with(fields->>'ts', of_day)
                AND fields->>'ts' ~ '^.{10}T[0-9]{2}:[0-9]{2}:[0-9]{2}[.][0-9]{6}Z$'
            ) IS NOT TRUE THEN 'has no valid time on the day of its content'
        END;
        EXIT WHEN fault IS NOT NULL;
    END LOOP;
    IF fault IS NULL AND bound IS DISTINCT FROM cardinality(envelopes) THEN
        fault := 'comes with an envelope that it does not bind';
    END IF;
    IF fault IS NOT NULL THEN
        RAISE 'a row was refused, because it %', fault USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $_$;
CREATE FUNCTION arcaeon.claim(new_id uuid, wanted text[], silence interval) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION arcaeon.claim_subject_key(fingerprint text) RETURNS text
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    UPDATE arcaeon.store SET subject_key = fingerprint
        WHERE subject_key IS NULL
            AND (arcaeon.is_administrator() OR NOT EXISTS (SELECT FROM arcaeon.ledgers));
    SELECT subject_key FROM arcaeon.store;
$$;
CREATE FUNCTION arcaeon.commit_durably() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION arcaeon.end_of_content(of_namespace text, of_day text) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION arcaeon.end_of_ledger(of_namespace text, OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    SELECT coalesce(max(generation), 0) INTO newest FROM arcaeon.ledgers WHERE namespace = of_namespace;
    SELECT start + length(text) + 1, line, text INTO size, lines, last_row FROM arcaeon.entries
        WHERE namespace = of_namespace AND generation = newest ORDER BY start DESC LIMIT 1;
    size := coalesce(size, 0);
    lines := coalesce(lines, 0);
END $$;
CREATE FUNCTION arcaeon.guard_writer() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    IF OLD.writer <> arcaeon.caller() AND NOT arcaeon.is_administrator()
        AND EXISTS (SELECT FROM pg_roles WHERE rolname = OLD.writer)
    THEN
        RAISE 'an agent may not change a row of arcaeon.% that the user % wrote', TG_TABLE_NAME, OLD.writer
            USING ERRCODE = 'insufficient_privilege';
    ELSIF TG_OP = 'DELETE' THEN
        RETURN OLD;
    END IF;
    NEW.writer := arcaeon.caller();
    RETURN NEW;
END $$;
CREATE FUNCTION arcaeon.has_canonical_floats(plain text) RETURNS boolean
    LANGUAGE sql STABLE
    SET extra_float_digits TO '1'
    AS $$
    -- PostgreSQL prints the same digits as Python, but starts to use exponents one digit sooner.
    SELECT coalesce(bool_and(number[1] IN (shortest, shortest || '.0')), true)
    FROM regexp_matches(regexp_replace(plain, '"[^"]*"', '', 'g'), '-?[0-9]+[.e][0-9.e+-]*', 'g') AS number,
        LATERAL (SELECT number[1]::float8::text) AS own (printed),
        LATERAL (SELECT CASE WHEN printed LIKE '%e+15' THEN printed::numeric::text ELSE printed END)
            AS python (shortest)
$$;
CREATE FUNCTION arcaeon.holds_its_leaf(body text, fields jsonb) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    record_text text;
BEGIN
    -- PostgreSQL cannot read an escaped NUL, so two escapes that are never canonical stand in meanwhile.
    body := replace(replace(body, E'\\\\', E'\\u005c'), E'\\u0000', E'\\u005f');
    record_text := regexp_replace((body::json->'record')::text, $re$("(?:[^"\\]|\\.)*")| $re$, E'\\1', 'g');
    record_text := replace(replace(record_text, E'\\u005f', E'\\u0000'), E'\\u005c', E'\\\\');
    RETURN (
        fields->'record'->'run_id' = fields->'run' AND fields->>'run' ~ '^[0-9a-f]+$'
        AND fields->'leaf' = to_jsonb(encode(sha256(convert_to(record_text, 'UTF8')), 'hex'))
    ) IS TRUE;
END $_$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE arcaeon.checkpoints (
    namespace text NOT NULL COLLATE pg_catalog."C",
    generation integer NOT NULL,
    start bigint NOT NULL,
    text bytea NOT NULL
);
CREATE FUNCTION arcaeon.is_administrator() RETURNS boolean
    LANGUAGE sql STABLE
    RETURN has_table_privilege(arcaeon.caller(), ('arcaeon.checkpoints'::regclass)::oid, 'INSERT'::text);
CREATE FUNCTION arcaeon.is_canonical(body text) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    padded text;
    has_long_key boolean;
BEGIN
    -- 1. Check the escapes, and replace them, so that every remaining quote starts or ends a string.
    IF strpos(body, E'\\') > 0 THEN
        IF body !~ $re$^(?:[^\\]|\\["\\bfnrt]|\\u000[0-7bef]|\\u001[0-9a-f])*\Z$re$ THEN
            RETURN false;
        END IF;
        body := replace(replace(replace(body, E'\\\\', '~'), E'\\"', '~'), E'\\', '~');
    END IF;
    -- 2. Check the keys' characters. Check any floats too, and replace those that jsonb spells differently.
    IF body !~ '^(?:"[A-Za-z0-9_-]+": |"[^"]*"|[][{}, 0-9-]|true|false|null)*$' THEN
        IF body !~ '^(?:"[A-Za-z0-9_-]+": |"[^"]*"|[][{}, 0-9.e+-]|true|false|null)*$'
            OR NOT arcaeon.has_canonical_floats(body)
        THEN
            RETURN false;
        END IF;
        body := replace(regexp_replace(body, 'e[+-][0-9]+(?=[],}])', '', 'g'), '-0.0', '-1.0');
    END IF;
    -- 3. Let jsonb check the rest. It prints canonical JSON, except that it sorts short keys first. With
    -- every key padded to one length, it also shows whether the keys were sorted, and whether one was
    -- repeated.
    SELECT string_agg(
            -- A piece does not end in a key if the separator is the start of a string such as ": ".
            CASE WHEN right(key, 1) IN ('', ' ', '[', '}') THEN piece
            ELSE piece || repeat(' ', 32 - octet_length(key)) END, '": '),
        bool_or(octet_length(key) > 32 AND right(key, 1) NOT IN (' ', '[', '}'))
        INTO padded, has_long_key
        FROM (
            SELECT piece, split_part(piece, '"', -1) AS key FROM string_to_table(body, '": ') AS piece
            OFFSET 0  -- This keeps the planner from computing `key` again for each use.
        ) AS pieces;
    RETURN NOT has_long_key AND padded::jsonb::text = padded;
END $_$;
CREATE FUNCTION arcaeon.keep_claims(needed uuid[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT needed <@ ARRAY(SELECT id FROM arcaeon.claims WHERE id = ANY (needed) FOR KEY SHARE) THEN
        RAISE 'this process has lost its claim on some traces in the inbox'
            USING ERRCODE = 'object_not_in_prerequisite_state';
    END IF;
END $$;
CREATE FUNCTION arcaeon.key_of(line bytea) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (substr(line, 1, 8) = '\x7b226b6579223a22'::bytea) THEN encode(substr(line, 9, 32), 'escape'::text) ELSE NULL::text END;
CREATE FUNCTION arcaeon.lines_in(data bytea) RETURNS bytea[]
    LANGUAGE sql STABLE
    RETURN ARRAY(SELECT convert_to(line.line, 'UTF8'::name) AS convert_to FROM unnest(trim_array(string_to_array((convert_from(lines_in.data, 'UTF8'::name) || '.'::text), '
'::text), 1)) line(line));
CREATE FUNCTION arcaeon.lock(what text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    LOOP
        PERFORM FROM arcaeon.locks WHERE name = what FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO arcaeon.locks VALUES (what) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN true;
END $$;
CREATE FUNCTION arcaeon.lock_namespace(of_namespace text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION arcaeon.lock_sealing() RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    old_lock CONSTANT bigint := hashtextextended('arcaeon sealing', 0);
BEGIN
    PERFORM arcaeon.lock('sealing');
    -- Clients for schema 1 take an advisory lock instead. Only an administrator who holds it is waited for.
    WHILE NOT pg_try_advisory_xact_lock(old_lock) AND EXISTS (
        SELECT FROM pg_locks JOIN pg_stat_get_activity(NULL) AS holder USING (pid)
        WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32 | objid::bigint) = old_lock
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND has_table_privilege(holder.usesysid, 'arcaeon.checkpoints', 'INSERT')
    ) LOOP
        PERFORM pg_sleep(0.1), pg_stat_clear_snapshot();
    END LOOP;
END $$;
CREATE FUNCTION arcaeon.parsed(line text) RETURNS jsonb
    LANGUAGE sql STABLE
    RETURN (CASE WHEN (strpos(line, '\u0000'::text) = 0) THEN line ELSE replace(replace(line, '\\'::text, '\u005c'::text), '\u0000'::text, convert_from(decode('efbfbd'::text, 'hex'::text), 'UTF8'::name)) END)::jsonb;
CREATE FUNCTION arcaeon.peers() RETURNS name[]
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
    SELECT array_agg(agent) FROM arcaeon.limits
    WHERE patterns = (SELECT patterns FROM arcaeon.limits WHERE agent = session_user)
$$;
CREATE FUNCTION arcaeon.refuse_old_receiver() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'the inbox of this database needs release 0.4.0 or later; upgrade this host'
        USING ERRCODE = 'object_not_in_prerequisite_state';
END $$;
CREATE FUNCTION arcaeon.refuse_schema_1() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE arcaeon.store SET version = 2 WHERE version < 2;
    RETURN NULL;
END $$;
CREATE FUNCTION arcaeon.remove_value(of_collection text, of_name text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
DECLARE
    own_table CONSTANT regclass := to_regclass(format('arcaeon.%I', 'shelf_' || of_collection));
BEGIN
    IF NOT has_table_privilege(arcaeon.caller(), coalesce(own_table, 'arcaeon.key_values'), 'INSERT') THEN
        RAISE 'permission denied for the collection %', of_collection
            USING ERRCODE = 'insufficient_privilege';
    ELSIF own_table IS NULL THEN
        DELETE FROM arcaeon.key_values WHERE collection = of_collection AND name = of_name;
    ELSE
        EXECUTE format('DELETE FROM %s WHERE name = $1', own_table) USING of_name;
    END IF;
END $_$;
CREATE FUNCTION arcaeon.stored_row(line bytea) RETURNS jsonb
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN arcaeon.parsed(convert_from(line, 'UTF8'));
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;
CREATE FUNCTION arcaeon.tip(of_namespace text, of_day text, OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea, OUT content_size bigint) RETURNS record
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    -- A call that began before the migration has only this lock.
    PERFORM pg_advisory_xact_lock(hashtextextended('arcaeon ledger ' || lower(of_namespace), 0));
    PERFORM arcaeon.lock_namespace(of_namespace);
    SELECT * INTO newest, size, lines, last_row FROM arcaeon.end_of_ledger(of_namespace);
    content_size := arcaeon.end_of_content(of_namespace, of_day);
END $$;
CREATE FUNCTION arcaeon.withdraw(of_namespace text, this_attempt uuid) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET lock_timeout TO '1s'
    AS $$
BEGIN
    PERFORM arcaeon.lock_namespace(of_namespace);
    INSERT INTO arcaeon.withdrawn VALUES (this_attempt) ON CONFLICT DO NOTHING;
END $$;
CREATE TABLE arcaeon.claims (
    id uuid NOT NULL,
    traces text[] NOT NULL,
    seen timestamp with time zone NOT NULL
);
CREATE TABLE arcaeon.content (
    namespace text NOT NULL COLLATE pg_catalog."C",
    day text NOT NULL COLLATE pg_catalog."C",
    start bigint NOT NULL,
    text bytea NOT NULL
);
CREATE TABLE arcaeon.entries (
    namespace text NOT NULL COLLATE pg_catalog."C",
    generation integer NOT NULL,
    start bigint NOT NULL,
    line bigint NOT NULL,
    text bytea NOT NULL,
    op text COLLATE pg_catalog."C",
    id text COLLATE pg_catalog."C",
    run text COLLATE pg_catalog."C",
    at text COLLATE pg_catalog."C",
    tool text,
    status text,
    subject text COLLATE pg_catalog."C",
    principal text
);
CREATE TABLE arcaeon.key_values (
    collection text NOT NULL,
    name text NOT NULL,
    data bytea NOT NULL,
    writer name
);
CREATE TABLE arcaeon.keyring (
    namespace text NOT NULL COLLATE pg_catalog."C",
    day text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    subjects text[],
    wrapped_to text NOT NULL,
    wrapped bytea NOT NULL,
    is_closed boolean DEFAULT false NOT NULL,
    CONSTRAINT keyring_subjects_check CHECK ((array_position(subjects, NULL::text) IS NULL))
);
CREATE TABLE arcaeon.ledgers (
    namespace text NOT NULL,
    generation integer NOT NULL
);
CREATE TABLE arcaeon.limits (
    agent name NOT NULL,
    patterns text[] NOT NULL
);
CREATE TABLE arcaeon.locks (
    name text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE arcaeon.owners (
    name text NOT NULL,
    seen timestamp with time zone NOT NULL,
    writer name
);
CREATE TABLE arcaeon.parcels (
    number bigint NOT NULL,
    trace text COLLATE pg_catalog."C",
    due double precision,
    is_rooted boolean,
    held bigint,
    notes bytea
);
ALTER TABLE arcaeon.parcels ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME arcaeon.parcels_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE arcaeon.public_keys (
    keys text[] NOT NULL,
    is_only boolean DEFAULT true NOT NULL,
    CONSTRAINT public_keys_is_only_check CHECK (is_only)
);
CREATE TABLE arcaeon.shelf_access (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.shelf_day_ends (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.shelf_days (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.shelf_erasures (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.shelf_hooks (
    name text NOT NULL,
    data bytea NOT NULL,
    writer name
);
CREATE TABLE arcaeon.shelf_openings (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.shelf_pauses (
    name text NOT NULL,
    data bytea NOT NULL,
    writer name
);
CREATE TABLE arcaeon.shelf_policies (
    name text NOT NULL,
    data bytea NOT NULL,
    writer name
);
CREATE TABLE arcaeon.shelf_spool (
    name text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE arcaeon.store (
    version integer NOT NULL,
    id text NOT NULL,
    subject_key text,
    schema_version integer
);
CREATE TABLE arcaeon.withdrawn (
    attempt uuid NOT NULL
);
INSERT INTO arcaeon.checkpoints VALUES ('billing', 1, 0, '\x7b227473223a22323032372d30312d30325431373a30383a32372e3430363131335a222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e355c6e69387073346b595862676c2f474155504f2f547566524871325278663774674b41495933386f65534339773d5c6e5c6ee280942061726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f31206d6437596842504c6b576863306265423643677576726c36436a536a446d6d56616f4c58626a6350614c744b716b61357a7166544e4e79536b6d42775a36476f594a352b356e7438352f77663045353278436868347636317777513d5c6e222c22766b6579223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c226c656e677468223a323536322c227461696c223a223738343165626636643534376434313632326537656238323739336533356664227d');
INSERT INTO arcaeon.checkpoints VALUES ('billing', 1, 475, '\x7b227473223a22323032372d30312d30325431373a30383a32372e3435353038335a222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e365c6e7039375472585a2b6a4948395a504e4a2b3156667a777a6b514c726942614331615652694d386a6231364d3d5c6e5c6ee280942061726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f31206d643759684c6e5447614b674e65484d456146463734424a4c3153365a51314f6a34426478677048542f376f466d4745327a2f485938487345766a6c782b67614f3650447a306974456c634e6f46544a736a7972356669364b41773d5c6e222c22766b6579223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c226c656e677468223a323737342c227461696c223a226462323762636262626431323236373965323564663035326566343134393238227d');
INSERT INTO arcaeon.checkpoints VALUES ('billing', 1, 950, '\x7b227473223a22323032372d30312d30345431373a30383a33302e3134303832315a222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e31305c6e676b644d6f6d7356385550497879382f3673766d6349666443692f7955795536325633795330394a334b773d5c6e5c6ee280942061726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f31206d643759684a364e326a43796d62336a7a68706a6b76556e6433564631514267777535373271726f726b324b654649305276675349725069595868794e76443364424e71397a784e5053657568566b44586b667064414c354541593d5c6e222c22766b6579223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c226c656e677468223a363035362c227461696c223a223663623637333839656230653131393662623266386530353566383039333731227d');
INSERT INTO arcaeon.checkpoints VALUES ('billing', 1, 1426, '\x7b227473223a22323032372d30312d30345431373a30383a33332e3334333234395a222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e31315c6e70434d626d6d35647065354b775a3772336f394571786951595a6e62764243795977366867463851434a633d5c6e5c6ee280942061726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f31206d643759684d786e4e69704e2b79786339596761704b506639436f446a737553626b4c57557773486c425542454d53314736534b6c547236316938336179796577376c413449377041534d514a6d32584a6c35354a79626b46414d3d5c6e222c22766b6579223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c226c656e677468223a363838382c227461696c223a226162343238663466366539343031313635373839663766363234643439316366227d');
INSERT INTO arcaeon.checkpoints VALUES ('billing', 1, 1902, '\x7b227473223a22323032372d30312d30345431373a30383a33372e3330323836365a222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e31325c6e5943426a73754c6a6c646759524970432b33722b41315148476a44526935496d6c5039344a2b31432f54733d5c6e5c6ee280942061726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f31206d64375968497a687441495658667a3857524750647a5338482f4e7a77756b73356b7152487a477154556834627132324a79426f344c6c634b744a397154683552754f454174505055674a6e335a6f4f58644332477444537677493d5c6e222c22766b6579223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c226c656e677468223a373038372c227461696c223a226336643731343135623330643265636138373935343836386630653431383961227d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-02', 0, '\x7b2273616c74223a226231303666366434313936396334383630306263646539316533303465613535222c2263616c6c223a223631636139353766343632376464353232356137386230366532336666393435222c227375626a656374223a6e756c6c2c226b696e64223a22746f6f6c2e7374617274222c2264617461223a7b22617267756d656e7473223a7b226f626a223a317d7d7d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-02', 152, '\x7b2273616c74223a226137356433653634626538626330663030373437343862643732393537323732222c2263616c6c223a223631636139353766343632376464353232356137386230366532336666393435222c227375626a656374223a6e756c6c2c226b696e64223a22746f6f6c2e656e64222c2264617461223a7b22726573756c74223a3134303532343539353234333137367d7d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-04', 0, '\x7b226b6579223a223161653061336134353535386432353739323162393138656665383262633736222c22646967657374223a2233653061663232633833656232373334643232626661353634623439383661383064346563653062623161303965343631303733383232643038383734396661222c2263616c6c223a223536323135383864323466653735306130616163646339326631636564326661222c227375626a65637473223a5b2263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c2236663163636333616532383237626639366435666530613666643831313033633334386264653933363839646130366431316634333232323230363939336166225d2c226b696e64223a22746f6f6c2e7374617274222c22656e63727970746564223a22565079754e584838764a50662b5837664e4c49666361504c2f354d2b5454584d70544a6c5452663661657a4d6d72496731547167684256454248663759575635697537676e5662776c514d35776a586e4b5a6f717753437164542f6e7250726655436e6e632f517a477a6a47524d6d5a6a68543956627252703553614e76694f662f437544565a5731703973386e564d306258445a752b73374262456d5a3558623177526f52763057327a7963446d4f4a5176634139335a4d6c674f57564e35654e2f7a5a517630425072764a346478527759653736724b496e4b6f4b534f7137364d73377936493859585270746839426c77563752415034425a32726c5a396164714634756f665442496537706b6847776d687850503642772f4475636648626352544c5866724f642b5236316a4e7743535150697a4941774e66685266706a6d63522f336a396a42544450487874333866655541746b377368507359676871513d3d227d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-04', 699, '\x7b226b6579223a223161653061336134353535386432353739323162393138656665383262633736222c22646967657374223a2231333536386665323465333331366531396631663835636462643139383734323630313133353030316332386136613263303534323665633465636433613938222c2263616c6c223a223536323135383864323466653735306130616163646339326631636564326661222c227375626a65637473223a5b2263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c2236663163636333616532383237626639366435666530613666643831313033633334386264653933363839646130366431316634333232323230363939336166225d2c226b696e64223a22746f6f6c2e656e64222c22656e63727970746564223a225543496b75657956706c6d53454e444778457545454f61597a4e4f452f6375495257596b545371356d307034397030344c6f754b52686572464965702b6c32772f3571724839456567656f306258797a58776f625253576e696e396958556a475569444b7966474a47557231526d506776567332794b636f78526437486c3539356a6f785953746c726279666c6a4a4734756f534f454c6d39596b59376a6678726550742f516a4a577a51546342435130594868627275596a5841323442564141314c36444a55345765376939457a44424d6d536b7959464b345374765a616a4b516d45547a4a645468462f4e4f2b335279574b42564e556657754c734831317a4275425a7055313748363574347a424f31393162374c793771527354784a44685669765a747a364175516b524c3768227d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-04', 2434, '\x7b226b6579223a226230616138313730613335333231646366393730653838313561326236363264222c22646967657374223a2236303634336237663963353066323933653637363161393031366333313732643563393062393939636632396431643531633762323064343031393739636535222c2263616c6c223a6e756c6c2c227375626a65637473223a5b5d2c226b696e64223a22657261736564222c22656e63727970746564223a224930443757766c6a5a46455679644577787059777642366f665554374e6d7562745332534b696c38736a636548363159306379416446306e68774d76666138616d616c6a336f4c7a6b677443487447535472696d52446f577a365261634b586a502f2f4b5953393631457a5344333370476f4c35386c55717130543445446d6a58714e5239584f76393071754a724253584254396b616849777850586d4951706f654974386c78734743706858684e3645516c39316e7a59554d33355830565255735259315a63454e7034536c704a2f695551545346514c6563686f414766646947744d63374a486250484b4371502b636747544f57586b6b414e4152574f6d6e4f67343976784c514968694a773d3d227d');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-04', 1344, '\x20202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020');
INSERT INTO arcaeon.content VALUES ('billing', '2027-01-04', 1916, '\x20202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020');
INSERT INTO arcaeon.entries VALUES ('billing', 1, 0, 1, '\x7b22666f726d6174223a20322c202267656e65726174696f6e223a20312c20226e616d657370616365223a202262696c6c696e67222c20226f70223a20226c65646765722e6f70656e222c202273746f7265223a20226437336264663864336230316263646463346361663536306366636165346131222c20227375626a6563745f6b6579223a20223139653834363964616531383636353836376534663639643232636565333262222c20227473223a2022323032372d30312d30325431373a30383a32372e3332323833305a222c2022636861696e223a20223236373238663635353463383037356238666138343134393866396461393363227d', 'ledger.open', NULL, NULL, '2027-01-02T17:08:27.322830Z', NULL, NULL, NULL, NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 254, 2, '\x7b226167656e74223a20226e696768746c79222c20226174223a2022323032372d30312d30325431373a30383a32362e3339383135395a222c20226f70223a202272756e2e7374617274222c20226f776e6572223a20226531636131316138363162343835636236366430656265363931653239323635222c202272756e223a20223464336330353562353361653064396462376535373063393933653862343339222c2022736f75726365223a2022707974686f6e222c20227473223a2022323032372d30312d30325431373a30383a32372e3335303631345a222c2022636861696e223a20223533323531613833303365326237383665653230343230333637643062323235227d', 'run.start', '4d3c055b53ae0d9db7e570c993e8b439', NULL, '2027-01-02T17:08:26.398159Z', NULL, NULL, NULL, NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 521, 3, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30325431373a30383a32372e3336323935375a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a35323562383836363538353761323165323135636261643631353465316238373235343437363933623538646538633533383462316461656664363533616461222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203135312c2022646179223a2022323032372d30312d3032222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a20307d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202235323562383836363538353761323165323135636261643631353465316238373235343437363933623538646538633533383462316461656664363533616461227d2c20226e616d65223a206e756c6c7d7d2c20226174223a2022323032372d30312d30325431373a30383a32372e3335373132305a222c2022617574686f72697479223a207b227072696e636970616c223a20226167656e743a2f2f62696c6c696e67222c202274696d655f736f75726365223a20226c6f63616c222c2022746f6f6c5f736368656d615f68617368223a202237356332643762623534313535636537227d2c202263616c6c223a20223631636139353766343632376464353232356137386230366532336666393435222c20226f70223a2022746f6f6c2e7374617274222c202272756e223a20223464336330353562353361653064396462376535373063393933653862343339222c2022746f6f6c223a20226964222c20227473223a2022323032372d30312d30325431373a30383a32372e3336323935375a222c2022766961223a20226465636f7261746f72222c2022636861696e223a20223836646337616663353133326636366535323332306535366138306264396534227d', 'tool.start', '61ca957f4627dd5225a78b06e23ff945', '4d3c055b53ae0d9db7e570c993e8b439', '2027-01-02T17:08:27.357120Z', 'id', NULL, NULL, 'agent://billing');
INSERT INTO arcaeon.entries VALUES ('billing', 1, 1292, 4, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30325431373a30383a32372e3337303138385a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a39356637653165356563353133383763313630646539363164303365386231323135346566356235313232663839663562616631393534323639343565323164222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203135322c2022646179223a2022323032372d30312d3032222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a203135327d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202239356637653165356563353133383763313630646539363164303365386231323135346566356235313232663839663562616631393534323639343565323164227d2c20226e616d65223a206e756c6c7d7d2c202263616c6c223a20223631636139353766343632376464353232356137386230366532336666393435222c20226475726174696f6e5f7573223a2035322c20226f70223a2022746f6f6c2e656e64222c202272756e223a20223464336330353562353361653064396462376535373063393933653862343339222c2022737461747573223a20226f6b222c2022746f6f6c223a20226964222c20227473223a2022323032372d30312d30325431373a30383a32372e3337303138385a222c2022636861696e223a20223439333035326562346133306330663835363161663262356465353466353136227d', 'tool.end', '61ca957f4627dd5225a78b06e23ff945', NULL, '2027-01-02T17:08:27.370188Z', 'id', 'ok', NULL, NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 1930, 5, '\x7b226c656166223a202235663166306333663062306536373264326561633966613931313864383439323733353230366637333630333839626461313133666239346334656263353264222c20226f70223a202272756e2e656e64222c20227265636f7264223a207b226163636f756e745f6964223a20226437336264663864336230316263646463346361663536306366636165346131222c20226167656e74223a20226e696768746c79222c2022636f7374223a206e756c6c2c2022656e646564223a20313739383930393730372e3337383239382c202265766964656e6365223a207b7d2c202265766964656e63655f6f6b223a20312c20226f75747075745f6279746573223a206e756c6c2c202272756e5f6964223a20223464336330353562353361653064396462376535373063393933653862343339222c2022736f75726365223a2022707974686f6e222c202273746172746564223a20313739383930393730362e3339383135392c2022737461747573223a20226f6b222c2022746f6b656e73223a206e756c6c2c2022746f6f6c5f63616c6c73223a20312c2022746f6f6c5f6576656e74735f68617368223a202232656365633838653564353235333736326464653137383739643764653031383561333466373031356535356661636664633434323434393565646239336431227d2c202272756e223a20223464336330353562353361653064396462376535373063393933653862343339222c20227473223a2022323032372d30312d30325431373a30383a32372e3337383339365a222c2022636861696e223a20223338343634303333393732303631666438306431373064373239323964363338227d', 'run.end', '4d3c055b53ae0d9db7e570c993e8b439', NULL, '2027-01-02T17:08:27.378396Z', NULL, NULL, NULL, NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 2562, 6, '\x7b226f70223a20226b6579222c20227473223a2022323032372d30312d30325431373a30383a32372e3430393232305a222c2022766b6579223a202261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f312b39396465643838342b41564f2f47624a7131676c456a463768436e2b66303831626b6e594875483642753972746a37543944517245222c2022636861696e223a20223565646165313335363863626137336337323838636464306464623061393939227d', 'key', NULL, NULL, '2027-01-02T17:08:27.409220Z', NULL, NULL, NULL, NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 2774, 7, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30345431373a30383a32392e3937393930305a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a33653061663232633833656232373334643232626661353634623439383661383064346563653062623161303965343631303733383232643038383734396661222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203639382c2022646179223a2022323032372d30312d3034222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a20307d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202233653061663232633833656232373334643232626661353634623439383661383064346563653062623161303965343631303733383232643038383734396661227d2c20226e616d65223a206e756c6c7d7d2c20226174223a2022323032372d30312d30345431373a30383a32392e3935303630315a222c2022617574686f72697479223a207b227072696e636970616c223a20226167656e743a2f2f62696c6c696e67222c202274696d655f736f75726365223a20226c6f63616c222c2022746f6f6c5f736368656d615f68617368223a202232363666636166633063313066383434227d2c202263616c6c223a20223536323135383864323466653735306130616163646339326631636564326661222c20226f70223a2022746f6f6c2e7374617274222c20227375626a656374223a202263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c20227375626a65637473223a205b2263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c202236663163636333616532383237626639366435666530613666643831313033633334386264653933363839646130366431316634333232323230363939336166225d2c2022746f6f6c223a2022726566756e64222c20227473223a2022323032372d30312d30345431373a30383a32392e3937393930305a222c2022766961223a20226465636f7261746f72222c2022636861696e223a20226631396139356164616662656334383263303030346163333133623735336464227d', 'tool.start', '5621588d24fe750a0aacdc92f1ced2fa', NULL, '2027-01-04T17:08:29.950601Z', 'refund', NULL, 'c618b4f9d94e75fd406d2aaaaed7e6fd2431c8e78874d04e1496a5c0a5537d22', 'agent://billing');
INSERT INTO arcaeon.entries VALUES ('billing', 1, 3735, 8, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30345431373a30383a33302e3035353332385a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a31333536386665323465333331366531396631663835636462643139383734323630313133353030316332386136613263303534323665633465636433613938222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203634342c2022646179223a2022323032372d30312d3034222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a203639397d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202231333536386665323465333331366531396631663835636462643139383734323630313133353030316332386136613263303534323665633465636433613938227d2c20226e616d65223a206e756c6c7d7d2c202263616c6c223a20223536323135383864323466653735306130616163646339326631636564326661222c20226475726174696f6e5f7573223a2033392c20226f70223a2022746f6f6c2e656e64222c2022737461747573223a20226f6b222c20227375626a656374223a202263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c20227375626a65637473223a205b2263363138623466396439346537356664343036643261616161656437653666643234333163386537383837346430346531343936613563306135353337643232222c202236663163636333616532383237626639366435666530613666643831313033633334386264653933363839646130366431316634333232323230363939336166225d2c2022746f6f6c223a2022726566756e64222c20227473223a2022323032372d30312d30345431373a30383a33302e3035353332385a222c2022636861696e223a20226530663664653462633065343233376637396636626637363233626263346133227d', 'tool.end', '5621588d24fe750a0aacdc92f1ced2fa', NULL, '2027-01-04T17:08:30.055328Z', 'refund', 'ok', 'c618b4f9d94e75fd406d2aaaaed7e6fd2431c8e78874d04e1496a5c0a5537d22', NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 4563, 9, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30345431373a30383a33302e3036303038365a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a65333038316462636162353839373339663635316336666464393131326136363436323230363839656163663263656230613866316231653539326261376564222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203537312c2022646179223a2022323032372d30312d3034222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a20313334347d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202265333038316462636162353839373339663635316336666464393131326136363436323230363839656163663263656230613866316231653539326261376564227d2c20226e616d65223a206e756c6c7d7d2c20226174223a2022323032372d30312d30345431373a30383a33302e3035393932395a222c2022617574686f72697479223a207b227072696e636970616c223a20226167656e743a2f2f62696c6c696e67222c202274696d655f736f75726365223a20226c6f63616c222c2022746f6f6c5f736368656d615f68617368223a202232363666636166633063313066383434227d2c202263616c6c223a20223237343832353062373564356339303931363436353037303164313831323134222c20226f70223a2022746f6f6c2e7374617274222c20227375626a656374223a202236303030326236313238663962636166333233336337306364336339663063646136363030316365383233616536373535643964343565343538653133333537222c2022746f6f6c223a2022726566756e64222c20227473223a2022323032372d30312d30345431373a30383a33302e3036303038365a222c2022766961223a20226465636f7261746f72222c2022636861696e223a20223639666565316238636166653065653964343864376637626336393536313932227d', 'tool.start', '2748250b75d5c909164650701d181214', NULL, '2027-01-04T17:08:30.059929Z', 'refund', NULL, '60002b6128f9bcaf3233c70cd3c9f0cda66001ce823ae6755d9d45e458e13357', 'agent://billing');
INSERT INTO arcaeon.entries VALUES ('billing', 1, 5377, 10, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30345431373a30383a33302e3038343333315a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a34373863393631663032343836656532656238336162346165386465636632323836313362303136613233643561373461383232313665343431373539623139222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203531372c2022646179223a2022323032372d30312d3034222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a20313931367d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202234373863393631663032343836656532656238336162346165386465636632323836313362303136613233643561373461383232313665343431373539623139227d2c20226e616d65223a206e756c6c7d7d2c202263616c6c223a20223237343832353062373564356339303931363436353037303164313831323134222c20226475726174696f6e5f7573223a2034322c20226f70223a2022746f6f6c2e656e64222c2022737461747573223a20226f6b222c20227375626a656374223a202236303030326236313238663962636166333233336337306364336339663063646136363030316365383233616536373535643964343565343538653133333537222c2022746f6f6c223a2022726566756e64222c20227473223a2022323032372d30312d30345431373a30383a33302e3038343333315a222c2022636861696e223a20226461353165666265356366313037376530613262626564616338656133393839227d', 'tool.end', '2748250b75d5c909164650701d181214', NULL, '2027-01-04T17:08:30.084331Z', 'refund', 'ok', '60002b6128f9bcaf3233c70cd3c9f0cda66001ce823ae6755d9d45e458e13357', NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 6056, 11, '\x7b226172746566616374223a207b22626f756e645f6174223a2022323032372d30312d30345431373a30383a33332e3235343934335a222c2022646967657374223a20227368613235363a7261772d62797465733a76313a36303634336237663963353066323933653637363161393031366333313732643563393062393939636632396431643531633762323064343031393739636535222c2022726563697065223a20227368613235363a7261772d62797465733a7631222c2022736f757263655f6d657461223a207b22636f6e74656e745f6c656e677468223a203434372c2022646179223a2022323032372d30312d3034222c20226b696e64223a2022656e76656c6f7065222c20226f6666736574223a20323433347d2c20227375626a656374223a207b22646967657374223a207b22736861323536223a202236303634336237663963353066323933653637363161393031366333313732643563393062393939636632396431643531633762323064343031393739636535227d2c20226e616d65223a206e756c6c7d7d2c20226279223a2022726f6f7440766d222c202264696765737473223a205b227368613235363a7261772d62797465733a76313a65333038316462636162353839373339663635316336666464393131326136363436323230363839656163663263656230613866316231653539326261376564222c20227368613235363a7261772d62797465733a76313a34373863393631663032343836656532656238336162346165386465636632323836313362303136613233643561373461383232313665343431373539623139225d2c20226b657973223a205b223164306634393063333932373466646532663930663563386439653136386663225d2c20226f70223a2022657261736564222c20227375626a656374223a202236303030326236313238663962636166333233336337306364336339663063646136363030316365383233616536373535643964343565343538653133333537222c20227473223a2022323032372d30312d30345431373a30383a33332e3235343934335a222c2022636861696e223a20223434643633666661313961343662376166323137373839333130343534623332227d', 'erased', NULL, NULL, '2027-01-04T17:08:33.254943Z', NULL, NULL, '60002b6128f9bcaf3233c70cd3c9f0cda66001ce823ae6755d9d45e458e13357', NULL);
INSERT INTO arcaeon.entries VALUES ('billing', 1, 6888, 12, '\x7b2264617465223a2022323032372d30312d3033222c20226f70223a20227365616c6564222c2022736861323536223a202261346636623831613539356336333039393664656633616161613031653638386437333566313462326238376566363135323636623939666238393537366663222c20227473223a2022323032372d30312d30345431373a30383a33372e3234373331315a222c2022636861696e223a20226531313365346633653437323861333634333266346265303033646131656334227d', 'sealed', NULL, NULL, '2027-01-04T17:08:37.247311Z', NULL, NULL, NULL, NULL);
INSERT INTO arcaeon.keyring VALUES ('billing', '2027-01-04', '1ae0a3a45558d257921b918efe82bc76', '{c618b4f9d94e75fd406d2aaaaed7e6fd2431c8e78874d04e1496a5c0a5537d22,6f1ccc3ae2827bf96d5fe0a6fd81103c348bde93689da06d11f43222206993af}', 'x25519:af43f254c5f7c02b2b3e51568c06782982f44689e6c7106d713237691bb35b05', '\xc5e196fc48956606e82c971eff4a47ceedb18c3d6ad36e9b7f6a6a73bde64e370f05caab196b6494497c410cb1a80cedcba92162fe6c15fcfeace7d0480a556fed05b631e67e4866374504ee95e94bca', false);
INSERT INTO arcaeon.keyring VALUES ('billing', '2027-01-04', 'b0aa8170a35321dcf970e8815a2b662d', '{}', 'x25519:af43f254c5f7c02b2b3e51568c06782982f44689e6c7106d713237691bb35b05', '\xfd130fa9a7ff7cf67cc3f179207e898541370b232ddef347db2329fcebbcb0343369dc83baae72b39b535c80337d52d7bdf2add8a548ec5a3c56e7b4aa9c66e0bd93c70681a170eb46ed9341713dd931', false);
INSERT INTO arcaeon.ledgers VALUES ('billing', 1);
INSERT INTO arcaeon.locks VALUES ('ledger billing');
INSERT INTO arcaeon.locks VALUES ('sealing');
INSERT INTO arcaeon.owners VALUES ('e1ca11a861b485cb66d0ebe691e29265', '2027-01-04 17:08:27.526262+00', 'owner');
INSERT INTO arcaeon.public_keys VALUES ('{x25519:af43f254c5f7c02b2b3e51568c06782982f44689e6c7106d713237691bb35b05}', true);
INSERT INTO arcaeon.shelf_days VALUES ('2027-01-02.json', '\x7b22636861696e5f68617368223a2263356464363539333538383836386265386466633233636565623065373665316636363736333435366230616563306461383734313536306432633438393835222c2264617465223a22323032372d30312d3032222c226c6561766573223a5b7b226c656166223a2235663166306333663062306536373264326561633966613931313864383439323733353230366637333630333839626461313133666239346334656263353264222c2272756e5f6964223a223464336330353562353361653064396462376535373063393933653862343339227d5d2c226c6564676572735f726f6f74223a2264656662646532316265346431303065653636383530336339393564663261313262313039656431363831643364353263306261373333373366366139616533222c226e5f72756e73223a312c2270726576223a2230303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030222c22707265765f66696c65223a2230303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303030222c22726f6f74223a2235663166306333663062306536373264326561633966613931313864383439323733353230366637333630333839626461313133666239346334656263353264222c2273706563223a226c656166203d207368613235362863616e6f6e6963616c204a534f4e206f6620612072756e2773207265636f7264293b206e6f6465203d20736861323536286c65667420686578202b20726967687420686578292c20616e206f6464206e6f64652070616972696e67207769746820697473656c663b20636861696e5f68617368203d2073686132353628707265763a646174653a726f6f74293b20707265765f66696c65203d2073686132353628746865206461792066696c65206265666f7265293b206c6564676572735f726f6f74203d20524643203639363220726f6f74206f7665722065616368206c656467657227732073616c74656420636865636b706f696e74227d0a');
INSERT INTO arcaeon.shelf_days VALUES ('2027-01-03.json', '\x7b22636861696e5f68617368223a2235363462626232353234623737333838373666336130343632336465666537393263613935333734383666626231636564383563623533393137613732663333222c2264617465223a22323032372d30312d3033222c226c6561766573223a5b5d2c226c6564676572735f726f6f74223a2261626663396339383635396138353234336436366231616437346135363565623366353534393662353361393262663162396439313864646663393733383564222c226e5f72756e73223a302c2270726576223a2263356464363539333538383836386265386466633233636565623065373665316636363736333435366230616563306461383734313536306432633438393835222c22707265765f66696c65223a2232633163636665356362626139366235336630326564303665623337336637346537333666643035616466313966356364666634373733323864333135303336222c22726f6f74223a2265336230633434323938666331633134396166626634633839393666623932343237616534316534363439623933346361343935393931623738353262383535222c2273706563223a226c656166203d207368613235362863616e6f6e6963616c204a534f4e206f6620612072756e2773207265636f7264293b206e6f6465203d20736861323536286c65667420686578202b20726967687420686578292c20616e206f6464206e6f64652070616972696e67207769746820697473656c663b20636861696e5f68617368203d2073686132353628707265763a646174653a726f6f74293b20707265765f66696c65203d2073686132353628746865206461792066696c65206265666f7265293b206c6564676572735f726f6f74203d20524643203639363220726f6f74206f7665722065616368206c656467657227732073616c74656420636865636b706f696e74227d0a');
INSERT INTO arcaeon.shelf_days VALUES ('index.json', '\x7b2264617973223a5b7b2264617465223a22323032372d30312d3032222c22726f6f74223a2235663166306333663062306536373264326561633966613931313864383439323733353230366637333630333839626461313133666239346334656263353264222c22636861696e5f68617368223a2263356464363539333538383836386265386466633233636565623065373665316636363736333435366230616563306461383734313536306432633438393835222c226e5f72756e73223a312c226c6174655f72756e73223a302c22736861323536223a2232633163636665356362626139366235336630326564303665623337336637346537333666643035616466313966356364666634373733323864333135303336222c226f7473223a6e756c6c2c22747372223a6e756c6c7d2c7b2264617465223a22323032372d30312d3033222c22726f6f74223a2265336230633434323938666331633134396166626634633839393666623932343237616534316534363439623933346361343935393931623738353262383535222c22636861696e5f68617368223a2235363462626232353234623737333838373666336130343632336465666537393263613935333734383666626231636564383563623533393137613732663333222c226e5f72756e73223a302c226c6174655f72756e73223a302c22736861323536223a2261346636623831613539356336333039393664656633616161613031653638386437333566313462326238376566363135323636623939666238393537366663222c226f7473223a6e756c6c2c22747372223a6e756c6c7d5d7d0a');
INSERT INTO arcaeon.shelf_openings VALUES ('2027-01-02.json', '\x5b7b2273616c74223a226262306639613333393834356533613735643963646433666565653965333437222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e31315c6e70434d626d6d35647065354b775a3772336f394571786951595a6e62764243795977366867463851434a633d5c6e227d5d0a');
INSERT INTO arcaeon.shelf_openings VALUES ('2027-01-03.json', '\x5b7b2273616c74223a223038323833633032383833656662346665346335613861613363393565326630222c22636865636b706f696e74223a2261726361656f6e2f64373362646638643362303162636464633463616635363063666361653461312f62696c6c696e672f315c6e31315c6e70434d626d6d35647065354b775a3772336f394571786951595a6e62764243795977366867463851434a633d5c6e227d5d0a');
INSERT INTO arcaeon.shelf_spool VALUES ('seal.json', '\x7b227365616c65645f7468726f756768223a22323032372d30312d3033222c22726561645f746f223a7b2262696c6c696e67223a363838387d2c226f70656e5f72756e73223a7b7d2c2277616974696e67223a7b7d2c227772697474656e5f6f6666223a5b5d2c226163746976655f64617973223a5b22323032372d30312d3034225d2c226e6f746564223a7b2262696c6c696e67223a22323032372d30312d3033227d7d');
INSERT INTO arcaeon.store VALUES (2, 'd73bdf8d3b01bcddc4caf560cfcae4a1', '19e8469dae18665867e4f69d22cee32b', 2);
SELECT pg_catalog.setval('arcaeon.parcels_number_seq', 1, false);
ALTER TABLE ONLY arcaeon.checkpoints
    ADD CONSTRAINT checkpoints_pkey PRIMARY KEY (namespace, generation, start);
ALTER TABLE ONLY arcaeon.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (id);
ALTER TABLE ONLY arcaeon.content
    ADD CONSTRAINT content_pkey PRIMARY KEY (namespace, day, start);
ALTER TABLE ONLY arcaeon.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (namespace, generation, start);
ALTER TABLE ONLY arcaeon.key_values
    ADD CONSTRAINT key_values_pkey PRIMARY KEY (collection, name);
ALTER TABLE ONLY arcaeon.keyring
    ADD CONSTRAINT keyring_pkey PRIMARY KEY (namespace, day, id);
ALTER TABLE ONLY arcaeon.ledgers
    ADD CONSTRAINT ledgers_pkey PRIMARY KEY (namespace, generation);
ALTER TABLE ONLY arcaeon.limits
    ADD CONSTRAINT limits_pkey PRIMARY KEY (agent);
ALTER TABLE ONLY arcaeon.locks
    ADD CONSTRAINT locks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.parcels
    ADD CONSTRAINT parcels_pkey PRIMARY KEY (number);
ALTER TABLE ONLY arcaeon.public_keys
    ADD CONSTRAINT public_keys_pkey PRIMARY KEY (is_only);
ALTER TABLE ONLY arcaeon.shelf_access
    ADD CONSTRAINT shelf_access_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_day_ends
    ADD CONSTRAINT shelf_day_ends_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_days
    ADD CONSTRAINT shelf_days_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_erasures
    ADD CONSTRAINT shelf_erasures_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_hooks
    ADD CONSTRAINT shelf_hooks_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_openings
    ADD CONSTRAINT shelf_openings_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_pauses
    ADD CONSTRAINT shelf_pauses_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_policies
    ADD CONSTRAINT shelf_policies_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.shelf_spool
    ADD CONSTRAINT shelf_spool_pkey PRIMARY KEY (name);
ALTER TABLE ONLY arcaeon.store
    ADD CONSTRAINT store_pkey PRIMARY KEY (id);
ALTER TABLE ONLY arcaeon.withdrawn
    ADD CONSTRAINT withdrawn_pkey PRIMARY KEY (attempt);
CREATE INDEX by_first_subject ON arcaeon.entries USING btree (subject) WHERE (subject IS NOT NULL);
CREATE INDEX by_id ON arcaeon.entries USING btree (id);
CREATE INDEX by_its_run ON arcaeon.entries USING btree (run) WHERE (run IS NOT NULL);
CREATE INDEX by_later_subject ON arcaeon.entries USING gin (string_to_array("substring"(encode(text, 'escape'::text), '"subjects": [[]"([^]]*)"]'::text), '", "'::text)) WHERE (POSITION(('\x227375626a65637473223a205b'::bytea) IN (text)) > 0);
CREATE INDEX by_time ON arcaeon.entries USING btree (op, at);
CREATE INDEX parcels_due_idx ON arcaeon.parcels USING btree (due);
CREATE INDEX parcels_held_idx ON arcaeon.parcels USING btree (held) WHERE (held > 0);
CREATE INDEX parcels_trace_idx ON arcaeon.parcels USING btree (trace);
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.checkpoints FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE DELETE OR UPDATE ON arcaeon.content FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE DELETE OR UPDATE ON arcaeon.entries FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.key_values FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.keyring FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.ledgers FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.limits FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.owners FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.parcels FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.public_keys FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_access FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_day_ends FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_days FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_erasures FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_hooks FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_openings FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_pauses FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_policies FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_spool FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.store FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER commit_durably BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.withdrawn FOR EACH STATEMENT EXECUTE FUNCTION arcaeon.commit_durably();
CREATE TRIGGER guard_writer BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.key_values FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer();
CREATE TRIGGER guard_writer BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.owners FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer();
CREATE TRIGGER guard_writer BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_hooks FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer();
CREATE TRIGGER guard_writer BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_pauses FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer();
CREATE TRIGGER guard_writer BEFORE INSERT OR DELETE OR UPDATE ON arcaeon.shelf_policies FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer();
CREATE TRIGGER refuse_old_receiver BEFORE INSERT OR DELETE ON arcaeon.parcels FOR EACH STATEMENT WHEN ((current_setting('arcaeon.knows_claims'::text, true) IS DISTINCT FROM 'on'::text)) EXECUTE FUNCTION arcaeon.refuse_old_receiver();
CREATE TRIGGER refuse_schema_1 AFTER UPDATE ON arcaeon.public_keys FOR EACH ROW WHEN ((new.keys <> '{}'::text[])) EXECUTE FUNCTION arcaeon.refuse_schema_1();
CREATE POLICY limits ON arcaeon.checkpoints USING ((namespace ~~ ANY (( SELECT arcaeon.allowed_namespaces() AS allowed_namespaces)::text[])));
CREATE POLICY limits ON arcaeon.entries USING ((namespace ~~ ANY (( SELECT arcaeon.allowed_namespaces() AS allowed_namespaces)::text[])));
CREATE POLICY limits ON arcaeon.key_values USING (((( SELECT arcaeon.peers() AS peers) IS NULL) OR (writer IS NULL) OR (writer = ANY (( SELECT arcaeon.peers() AS peers)::name[]))));
CREATE POLICY limits ON arcaeon.ledgers USING ((namespace ~~ ANY (( SELECT arcaeon.allowed_namespaces() AS allowed_namespaces)::text[])));
CREATE POLICY limits ON arcaeon.owners USING (((( SELECT arcaeon.peers() AS peers) IS NULL) OR (writer IS NULL) OR (writer = ANY (( SELECT arcaeon.peers() AS peers)::name[]))));
CREATE POLICY limits ON arcaeon.shelf_hooks USING (((( SELECT arcaeon.peers() AS peers) IS NULL) OR (writer IS NULL) OR (writer = ANY (( SELECT arcaeon.peers() AS peers)::name[]))));
CREATE POLICY limits ON arcaeon.shelf_openings USING ((( SELECT arcaeon.peers() AS peers) IS NULL));
CREATE POLICY limits ON arcaeon.shelf_pauses USING (((( SELECT arcaeon.peers() AS peers) IS NULL) OR (writer IS NULL) OR (writer = ANY (( SELECT arcaeon.peers() AS peers)::name[]))));
CREATE POLICY limits ON arcaeon.shelf_policies USING ((name ~~ ANY (( SELECT arcaeon.allowed_namespaces() AS allowed_namespaces)::text[])));
REVOKE ALL ON FUNCTION arcaeon.accept_keys(of_namespace text, of_day text, envelopes bytea[], new_keys json) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.add_ledger(of_namespace text, of_generation integer, rows jsonb[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.append(of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint, new_rows bytea, row_places jsonb, envelopes bytea, envelope_places jsonb, fences jsonb) FROM PUBLIC;
REVOKE ALL ON PROCEDURE arcaeon.append_rows(IN of_namespace text, IN of_generation integer, IN known_size bigint, IN of_day text, IN bodies bytea[], IN envelopes bytea[], IN new_keys json, IN this_attempt uuid, IN needed_claims uuid[], OUT size bigint, OUT lines bytea[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.binding(ts text, digest text, size bigint) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.binds_an_envelope(body bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.caller() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.chain_at_end(line bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.chain_rows(of_namespace text, of_generation integer, known_size bigint, of_day text, bodies bytea[], envelopes bytea[], new_keys json, this_attempt uuid, needed_claims uuid[], OUT size bigint, OUT lines bytea[]) FROM PUBLIC;
REVOKE ALL ON PROCEDURE arcaeon.change_inbox(IN own_claims uuid[], IN taken bigint[], IN traces text[], IN dues double precision[], IN are_rooted boolean[], IN sizes bigint[], IN spans bytea[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.check_opening(of_namespace text, of_generation integer, opening jsonb, newest integer, size bigint, last_line bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.check_rows(bodies bytea[], envelopes bytea[], of_day text, is_opening boolean) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.claim(new_id uuid, wanted text[], silence interval) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.claim_subject_key(fingerprint text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.commit_durably() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.end_of_content(of_namespace text, of_day text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.end_of_ledger(of_namespace text, OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.guard_writer() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.has_canonical_floats(plain text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.holds_its_leaf(body text, fields jsonb) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.is_administrator() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.is_canonical(body text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.keep_claims(needed uuid[]) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.key_of(line bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.lines_in(data bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.lock(what text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.lock_namespace(of_namespace text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.lock_sealing() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.parsed(line text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.refuse_old_receiver() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.refuse_schema_1() FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.remove_value(of_collection text, of_name text) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.stored_row(line bytea) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.tip(of_namespace text, of_day text, OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea, OUT content_size bigint) FROM PUBLIC;
REVOKE ALL ON FUNCTION arcaeon.withdraw(of_namespace text, this_attempt uuid) FROM PUBLIC;
