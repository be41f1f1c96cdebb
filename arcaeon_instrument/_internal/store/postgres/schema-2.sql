-- Schema 2: the database takes no agent's word.
--
-- An administrator is a user who may add checkpoints: the owner, a signer or an eraser. Everyone else is an
-- agent. The database works out each row's position and search columns itself. It accepts from an agent only
-- ordinary rows that will verify, and a new generation only when it can see for itself that one is due.

-- `schema_version` is the last of these files that has run. `version` is the oldest schema that a client has
-- to know. It stays 1, because clients that were written for schema 1 go on working.
ALTER TABLE arcaeon.store ADD COLUMN schema_version integer;

-- Inside a SECURITY DEFINER function, `current_user` is the function's owner and not its caller.
CREATE FUNCTION arcaeon.caller() RETURNS name LANGUAGE sql STABLE
    RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

CREATE FUNCTION arcaeon.is_administrator() RETURNS boolean LANGUAGE sql STABLE
    RETURN has_table_privilege(arcaeon.caller(), 'arcaeon.checkpoints', 'INSERT');

-- Reading rows ---------------------------------------------------------------------------------------------

-- jsonb cannot hold a NUL, so this reads one as U+FFFD, as `queries.storable` does.
CREATE FUNCTION arcaeon.parsed(line text) RETURNS jsonb LANGUAGE sql STABLE
    RETURN (CASE WHEN strpos(line, E'\\u0000') = 0 THEN line ELSE
        replace(replace(line, E'\\\\', E'\\u005c'), E'\\u0000', convert_from(decode('efbfbd', 'hex'), 'UTF8'))
    END)::jsonb;

-- This returns NULL for a line that is damaged.
CREATE FUNCTION arcaeon.stored_row(line bytea) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN arcaeon.parsed(convert_from(line, 'UTF8'));
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END $$;

CREATE FUNCTION arcaeon.lines_in(data bytea) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF length(data) = 0 THEN
        RETURN '{}';
    ELSIF get_byte(data, length(data) - 1) <> 10 THEN
        RAISE 'the last line has no line end' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN trim_array(string_to_array(convert_from(data, 'UTF8'), E'\n'), 1);
END $$;

-- Checking what an agent sends -----------------------------------------------------------------------------

-- This returns whether each float in `plain`, which has no escapes, is spelled as Python spells it.
CREATE FUNCTION arcaeon.has_canonical_floats(plain text) RETURNS boolean LANGUAGE sql STABLE
SET extra_float_digits = 1 AS $$
    -- PostgreSQL prints the same digits as Python, but starts to use exponents one digit sooner.
    SELECT coalesce(bool_and(number[1] IN (shortest, shortest || '.0')), true)
    FROM regexp_matches(regexp_replace(plain, '"[^"]*"', '', 'g'), '-?[0-9]+[.e][0-9.e+-]*', 'g') AS number,
        LATERAL (SELECT number[1]::float8::text) AS own (printed),
        LATERAL (SELECT CASE WHEN printed LIKE '%e+15' THEN printed::numeric::text ELSE printed END)
            AS python (shortest)
$$;

-- This returns whether `body` is spelled exactly as `canonical.chain_body` spells its value. The verifier
-- hashes that spelling, so a row in any other would break the chain. A key may have at most 32 letters,
-- digits, hyphens and underscores.
CREATE FUNCTION arcaeon.is_canonical(body text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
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
END $$;

-- The column `subject` has only a row's first subject. This index finds a row by the others.
CREATE FUNCTION arcaeon.subjects_in(line bytea) RETURNS text[] LANGUAGE sql IMMUTABLE
    RETURN string_to_array(substring(encode(line, 'escape') FROM '"subjects": \["([^]]*)"\]'), '", "');
CREATE INDEX by_later_subject ON arcaeon.entries USING gin (arcaeon.subjects_in(text))
    WHERE position('"subjects": ['::bytea IN text) > 0;

-- This returns the start of a row that binds `envelope`, as `entries._binding` spells it.
CREATE FUNCTION arcaeon.binding(ts text, digest text, size bigint, start bigint)
RETURNS text LANGUAGE sql STABLE
    RETURN format(
        '{"artefact": {"bound_at": "%1$s", "digest": "sha256:raw-bytes:v1:%2$s", '
        '"recipe": "sha256:raw-bytes:v1", '
        '"source_meta": {"content_length": %3$s, "day": "%5$s", "kind": "envelope", "offset": %4$s}, '
        '"subject": {"digest": {"sha256": "%2$s"}, "name": null}}, ',
        ts, digest, size, start, left(ts, 10));

-- This returns whether a `run.end` row's record, id and leaf agree, as `runs.holds_its_leaf` does. `body` is
-- canonical, so the record's compact form is its text without the spaces between tokens.
CREATE FUNCTION arcaeon.holds_its_leaf(body text, fields jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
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
END $$;

-- This raises unless an agent may append these rows after the value `chain`, with these envelopes. `chain` is
-- NULL if the last row is too damaged to have one.
CREATE FUNCTION arcaeon.check_rows(
    lines text[], envelopes text[], chain text, of_day text, content_size bigint, is_opening boolean
) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    ordinary CONSTANT text[] :=
        '{tool.start, tool.end, decision, policy, gap, run.start, run.usage, run.end}';
    -- Readers compute with these fields. Each is null, or else a string, an object or a whole number.
    wrong_type CONSTANT text :=
        '"(?:agent|at|call|digest|owner|parent|principal|reason|resumes|run|since|source|status|subject|tool'
        '|until|verdict|via)": [^"n]'
        '|"(?:authority|policy|record)": [^{n]'
        '|"calls": (?:[^0-9n]|[0-9]+[.e])';
    line text;
    bytes bytea;
    ending bytea;
    body text;
    ts text;
    envelope bytea;
    binding bytea;
    bound integer := 0;
    fields jsonb;
    fault text;
BEGIN
    FOREACH line IN ARRAY lines LOOP
        -- A line is its body, with `, "chain": "<32 digits>"` before the closing brace. It is cut as bytes,
        -- because counting characters is slow.
        bytes := convert_to(line, 'UTF8');
        ending := substr(bytes, length(bytes) - 45);
        bytes := substr(bytes, 1, greatest(length(bytes) - 46, 0)) || '}'::bytea;
        chain := coalesce(
            encode(substr(sha256(convert_to(chain, 'UTF8') || bytes), 1, 16), 'hex'),
            substring(line FROM '[0-9a-f]{32}(?="}$)'), '');
        IF ending <> (', "chain": "' || chain || '"}')::bytea THEN
            fault := 'does not continue the hash chain';
            EXIT;
        END IF;
        ts := NULL;
        IF substr(bytes, 1, 13) = '{"artefact": '::bytea THEN
            bound := bound + 1;
            ts := substr(line, 28, 27);
            envelope := convert_to(envelopes[bound], 'UTF8');
            binding := convert_to(
                arcaeon.binding(ts, encode(sha256(envelope), 'hex'), length(envelope), content_size), 'UTF8');
            IF envelope IS NULL OR substr(bytes, 1, length(binding)) <> binding THEN
                fault := 'does not bind its envelope, at the end of the content';
                EXIT;
            END IF;
            content_size := content_size + length(envelope) + 1;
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
                octet_length(line) > 64 << 20 OR fields @? 'strict $.**{200}'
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
    IF fault IS NULL AND bound <> cardinality(envelopes) THEN
        fault := 'comes with an envelope that it does not bind';
    END IF;
    IF fault IS NOT NULL THEN
        RAISE 'a row was refused, because it %', fault USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

-- This raises unless an agent may start this generation with this row. The last three arguments describe the
-- newest generation so far. The client decides in `rules.reason_for_new_generation`; this only checks it.
CREATE FUNCTION arcaeon.check_opening(
    of_namespace text, of_generation integer, opening jsonb, newest integer, size bigint, last_row jsonb
) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    store arcaeon.store;
    expected jsonb;
    signed_size bigint;
    is_previous_known boolean;
    reason text;
BEGIN
    SELECT * INTO store FROM arcaeon.store;
    expected := jsonb_build_object(
        'op', 'ledger.open', 'format', 1, 'store', store.id,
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
            WHEN last_row->>'chain' IS NULL OR size < signed_size THEN 'damaged'
            WHEN last_row->>'op' = 'ledger.close' THEN 'rotated'
        END;
        expected := expected || jsonb_build_object(
            'reason', reason, 'previous', CASE WHEN is_previous_known THEN opening->'previous' END);
    END IF;
    IF of_generation <> newest + 1 OR (newest > 0 AND reason IS NULL) THEN
        RAISE 'an agent may not start generation % of %', of_generation, of_namespace
            USING ERRCODE = 'insufficient_privilege';
    ELSIF (opening - 'ts' - 'chain')::text <> expected::text THEN
        RAISE 'the first row does not describe this ledger' USING ERRCODE = 'invalid_parameter_value';
    -- Sealing starts on the day of the oldest first row, and `verify --since` goes by these times too.
    ELSIF abs(extract(epoch FROM (opening->>'ts')::timestamptz - now())) > 86400 THEN
        RAISE 'no ledger was started, because the clocks of this host and the database differ by over a day'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

-- Appending ------------------------------------------------------------------------------------------------

-- This is the collection `rules.DAY_ENDS`. Agents cannot write to it, because it decides a position.
CREATE TABLE arcaeon.shelf_day_ends (name text PRIMARY KEY, data bytea NOT NULL);

-- This locks a namespace until the transaction ends, and returns where its next row and envelope go.
CREATE OR REPLACE FUNCTION arcaeon.tip(
    of_namespace text, of_day text,
    OUT newest integer, OUT size bigint, OUT lines bigint, OUT last_row bytea, OUT content_size bigint
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- An agent that leaves its transaction open loses the lock, unless it changes this setting again.
    IF NOT arcaeon.is_administrator() THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '2s', true);
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('arcaeon ledger ' || lower(of_namespace), 0));
    SELECT coalesce(max(generation), 0) INTO newest FROM arcaeon.ledgers WHERE namespace = of_namespace;
    SELECT start + length(text) + 1, line, text INTO size, lines, last_row FROM arcaeon.entries
        WHERE namespace = of_namespace AND generation = newest ORDER BY start DESC LIMIT 1;
    SELECT start + length(text) + 1 INTO content_size FROM arcaeon.content
        WHERE namespace = of_namespace AND day = of_day ORDER BY start DESC LIMIT 1;
    IF content_size IS NULL THEN
        SELECT convert_from(data, 'UTF8')::bigint INTO content_size FROM arcaeon.shelf_day_ends
            WHERE name = of_namespace || '.' || of_day;
    END IF;
    size := coalesce(size, 0);
    lines := coalesce(lines, 0);
    content_size := coalesce(content_size, 0);
END $$;

CREATE FUNCTION arcaeon.as_text(value jsonb) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN jsonb_typeof(value) = 'string' THEN value #>> '{}' END;

-- This is Python's `first or second`.
CREATE FUNCTION arcaeon.either(first jsonb, second jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN first <> ALL (ARRAY['null', 'false', '0', '""', '[]', '{}']::jsonb[])
        THEN first ELSE second END;

-- This is the only way to add rows. The generation and the two sizes say where the client expects the ledger
-- and the day's content to end. If they end anywhere else, this writes nothing and returns false. `fences`
-- lists transactions that must still be running.
CREATE FUNCTION arcaeon.append(
    of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint,
    new_rows bytea, new_envelopes bytea, fences jsonb
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lines text[] := arcaeon.lines_in(new_rows);
    envelopes text[] := arcaeon.lines_in(new_envelopes);
    tip record;
    is_opening boolean;
    last_row jsonb;
BEGIN
    IF (
        of_namespace ~ '^[A-Za-z0-9][A-Za-z0-9._-]*$' AND length(of_namespace) <= 64
        AND of_generation BETWEEN 1 AND 999999999 AND of_day ~ '^[0-9]{4}-[0-9]{2}-[0-9]{2}$'
        AND of_day::date IS NOT NULL AND cardinality(lines) > 0
        AND num_nulls(at_size, at_content_size, envelopes) = 0
    ) IS NOT TRUE THEN
        RAISE 'an append needs a valid ledger, a date, and at least one row'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    -- At a stricter level, this could miss rows that were committed before it got the lock.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'an append needs the isolation level READ COMMITTED' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    tip := arcaeon.tip(of_namespace, of_day);
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF fences <> '[]' THEN
        IF EXISTS (SELECT FROM jsonb_array_elements_text(fences) AS fence
                   WHERE pg_xact_status(fence::xid8) IS DISTINCT FROM 'in progress') THEN
            RAISE 'this process has lost its lock on the inbox'
                USING ERRCODE = 'object_not_in_prerequisite_state';
        END IF;
    END IF;

    is_opening := of_generation > tip.newest AND at_size = 0;
    IF at_content_size <> tip.content_size
        OR NOT (is_opening OR (of_generation = tip.newest AND at_size = tip.size))
    THEN
        RETURN false;
    END IF;
    IF NOT arcaeon.is_administrator() THEN
        last_row := arcaeon.stored_row(tip.last_row);
        IF is_opening THEN
            PERFORM arcaeon.check_opening(
                of_namespace, of_generation, arcaeon.parsed(array_to_string(lines, E'\n')),
                tip.newest, tip.size, last_row);
        ELSIF tip.size = 0 OR last_row->>'op' = 'ledger.close' THEN
            RETURN false;
        END IF;
        PERFORM arcaeon.check_rows(
            lines, envelopes, CASE WHEN is_opening THEN 'genesis' ELSE last_row->>'chain' END,
            of_day, tip.content_size, is_opening);
    END IF;

    IF is_opening THEN
        IF EXISTS (SELECT FROM arcaeon.ledgers
                   WHERE lower(namespace) = lower(of_namespace) AND namespace <> of_namespace) THEN
            RAISE 'the namespace differs only in case from one that exists' USING ERRCODE = 'invalid_name';
        END IF;
        INSERT INTO arcaeon.ledgers VALUES (of_namespace, of_generation);
        tip.lines := 0;
    END IF;
    -- The search columns are those of `queries.columns_of`.
    INSERT INTO arcaeon.entries
        SELECT of_namespace, of_generation, at_size + ends_at - octet_length(line) - 1, tip.lines + number,
            convert_to(line, 'UTF8'),
            arcaeon.as_text(fields->'op'),
            arcaeon.as_text(arcaeon.either(fields->'call', fields->'run')),
            CASE WHEN fields->>'op' = 'tool.start' THEN arcaeon.as_text(fields->'run') END,
            arcaeon.as_text(arcaeon.either(fields->'at', fields->'ts')),
            arcaeon.as_text(fields->'tool'),
            arcaeon.as_text(fields->'status'),
            arcaeon.as_text(fields->'subject'),
            arcaeon.as_text(fields->'authority'->'principal')
        FROM (
            SELECT *, arcaeon.parsed(line) AS fields,
                sum(octet_length(line) + 1) OVER (ORDER BY number) AS ends_at
            FROM unnest(lines) WITH ORDINALITY AS each (line, number)
        ) AS parsed;
    INSERT INTO arcaeon.content
        SELECT of_namespace, of_day,
            at_content_size + sum(octet_length(line) + 1) OVER (ORDER BY number) - octet_length(line) - 1,
            convert_to(line, 'UTF8')
        FROM unnest(envelopes) WITH ORDINALITY AS each (line, number);
    RETURN true;
END $$;

-- Clients for schema 1 call this form. The positions and search columns that they send are ignored.
CREATE OR REPLACE FUNCTION arcaeon.append(
    of_namespace text, of_generation integer, at_size bigint, of_day text, at_content_size bigint,
    new_rows bytea, row_places jsonb, envelopes bytea, envelope_places jsonb, fences jsonb
) RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT arcaeon.append(
        of_namespace, of_generation, at_size, of_day, at_content_size, new_rows, envelopes, fences)
$$;

-- The first host with a subject key decides which key the store has, and this returns that key's fingerprint.
-- Hosts with another key are refused from then on, so an agent may decide only while there are no ledgers.
CREATE OR REPLACE FUNCTION arcaeon.claim_subject_key(fingerprint text)
RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE arcaeon.store SET subject_key = fingerprint
        WHERE subject_key IS NULL
            AND (arcaeon.is_administrator() OR NOT EXISTS (SELECT FROM arcaeon.ledgers));
    SELECT subject_key FROM arcaeon.store;
$$;

-- Key-value data and heartbeats ----------------------------------------------------------------------------

-- This holds every collection that has no table of its own.
CREATE TABLE arcaeon.key_values (
    collection text, name text, data bytea NOT NULL, PRIMARY KEY (collection, name)
);

-- This lets an agent change or delete only what its own user wrote, or a user that no longer exists. It is a
-- trigger because row-level security would make `pg_dump` fail for anyone but the owner.
CREATE FUNCTION arcaeon.guard_writer() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

DO $$
DECLARE
    guarded text;
BEGIN
    FOREACH guarded IN ARRAY '{key_values, shelf_hooks, shelf_pauses, shelf_policies, owners}'::text[] LOOP
        EXECUTE format('ALTER TABLE arcaeon.%I ADD COLUMN writer name', guarded);
        EXECUTE format(
            'CREATE TRIGGER guard_writer BEFORE INSERT OR UPDATE OR DELETE ON arcaeon.%I '
            'FOR EACH ROW EXECUTE FUNCTION arcaeon.guard_writer()', guarded);
    END LOOP;
END $$;

-- Grants ---------------------------------------------------------------------------------------------------

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA arcaeon FROM PUBLIC;

-- Each new object gets the grants of an old one, so that nobody has to run `database roles` again.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format(
            'GRANT %s ON %s TO %s', privilege_type, new_object, coalesce(quote_ident(rolname), 'PUBLIC'))
        FROM (
            SELECT 'FUNCTION arcaeon.append(text, integer, bigint, text, bigint, bytea, bytea, jsonb)', proacl
            FROM pg_proc WHERE pronamespace = 'arcaeon'::regnamespace AND proname = 'append' AND pronargs = 10
            UNION ALL
            SELECT 'arcaeon.key_values', relacl FROM pg_class WHERE oid = 'arcaeon.shelf_pauses'::regclass
            UNION ALL
            SELECT 'arcaeon.shelf_day_ends', relacl FROM pg_class WHERE oid = 'arcaeon.shelf_erasures'::regclass
        ) AS old (new_object, grants), aclexplode(grants) LEFT JOIN pg_roles ON pg_roles.oid = grantee
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
