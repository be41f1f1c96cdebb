-- What the database accepts from an agent: only ordinary rows that will verify, and a new generation only
-- when the database can see for itself that one is due.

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

CREATE FUNCTION arcaeon.binds_an_envelope(body bytea) RETURNS boolean LANGUAGE sql IMMUTABLE
    RETURN substr(body, 1, 13) = '{"artefact": '::bytea;

-- This returns the id of an encrypted line's data key, or NULL for a plain envelope.
CREATE FUNCTION arcaeon.key_of(line bytea) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN substr(line, 1, 8) = '{"key":"'::bytea THEN encode(substr(line, 9, 32), 'escape') END;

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

-- This returns the start of a row that binds an envelope at offset 0, as `entries._binding` spells it.
CREATE FUNCTION arcaeon.binding(ts text, digest text, size bigint)
RETURNS text LANGUAGE sql STABLE
    RETURN format(
        '{"artefact": {"bound_at": "%1$s", "digest": "sha256:raw-bytes:v1:%2$s", '
        '"recipe": "sha256:raw-bytes:v1", '
        '"source_meta": {"content_length": %3$s, "day": "%4$s", "kind": "envelope", "offset": 0}, '
        '"subject": {"digest": {"sha256": "%2$s"}, "name": null}}, ',
        ts, digest, size, left(ts, 10));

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

-- This raises unless an agent may append these rows with these envelopes.
CREATE FUNCTION arcaeon.check_rows(bodies bytea[], envelopes bytea[], of_day text, is_opening boolean)
RETURNS void LANGUAGE plpgsql STABLE AS $$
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
END $$;

-- This raises unless an agent may start this generation with this row. The last three arguments describe the
-- newest generation so far. The client decides in `rules.reason_for_new_generation`; this only checks it.
CREATE FUNCTION arcaeon.check_opening(
    of_namespace text, of_generation integer, opening jsonb, newest integer, size bigint, last_line bytea
) RETURNS void LANGUAGE plpgsql STABLE AS $$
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
