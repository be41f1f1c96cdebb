-- Schema 2: the database chains rows itself, and takes no agent's word.
--
-- The files of this folder run in order, in one transaction. Agents wait meanwhile, so nothing here may
-- rewrite a large table.
--
-- An administrator is a user who may add checkpoints: the owner, a signer or an eraser. Everyone else is an
-- agent.

-- Clients for schema 1 lock these tables in this order, so taking them first cannot cause a deadlock.
LOCK arcaeon.parcels, arcaeon.store, arcaeon.ledgers;

-- `schema_version` is the last schema that was set up. `version` is the oldest schema that a client has to
-- know. It stays 1 until the store encrypts, because agents for schema 1 go on working until then.
ALTER TABLE arcaeon.store ADD COLUMN schema_version integer;

-- Logical replication refuses to change a table that has no primary key.
ALTER TABLE arcaeon.store ADD PRIMARY KEY (id);
ALTER TABLE arcaeon.parcels ADD PRIMARY KEY (number);

-- This is the collection `rules.DAY_ENDS`. Agents cannot write to it, because it decides a position.
CREATE TABLE arcaeon.shelf_day_ends (name text PRIMARY KEY, data bytea NOT NULL);

-- This holds every collection that has no table of its own.
CREATE TABLE arcaeon.key_values (
    collection text, name text, data bytea NOT NULL, PRIMARY KEY (collection, name)
);

-- These are the appends whose clients have given up waiting for an answer. They must not happen later.
CREATE TABLE arcaeon.withdrawn (attempt uuid PRIMARY KEY);

-- Each row has the traces that one receiver is working on, and the time of its last sign of life.
CREATE TABLE arcaeon.claims (id uuid PRIMARY KEY, traces text[] NOT NULL, seen timestamptz NOT NULL);

-- A user who is listed here may use only the namespaces that are LIKE one of the patterns.
CREATE TABLE arcaeon.limits (agent name PRIMARY KEY, patterns text[] NOT NULL);

-- A lock is a row of this table. An advisory lock would not do, because any user can take any of those.
CREATE TABLE arcaeon.locks (name text COLLATE "C" PRIMARY KEY);

-- This takes a lock until the transaction ends. It returns a value, because PL/pgSQL calls a function much
-- faster in an expression than with PERFORM.
CREATE FUNCTION arcaeon.lock(what text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        PERFORM FROM arcaeon.locks WHERE name = what FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO arcaeon.locks VALUES (what) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN true;
END $$;

-- This takes the lock under which days are sealed and erasures are carried out.
CREATE FUNCTION arcaeon.lock_sealing() RETURNS void LANGUAGE plpgsql AS $$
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

-- Inside a SECURITY DEFINER function, `current_user` is the function's owner and not its caller.
CREATE FUNCTION arcaeon.caller() RETURNS name LANGUAGE sql STABLE
    RETURN coalesce(nullif(current_setting('role'), 'none')::name, session_user);

CREATE FUNCTION arcaeon.is_administrator() RETURNS boolean LANGUAGE sql STABLE
    RETURN has_table_privilege(arcaeon.caller(), 'arcaeon.checkpoints'::regclass, 'INSERT');

-- This returns the namespaces that the user may use, as patterns for LIKE. It goes by the user who logged in,
-- because that user can take another role.
CREATE FUNCTION arcaeon.allowed_namespaces() RETURNS text[] LANGUAGE plpgsql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce((SELECT patterns FROM arcaeon.limits WHERE agent = session_user), '{%}');
END $$;

-- This makes the transaction's commit wait for the disk, even where the server is set not to.
CREATE FUNCTION arcaeon.commit_durably() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN NULL;
END $$;

-- These are the wrapped data keys. An erasure closes a key before it destroys it, so that writers give it up.
CREATE TABLE arcaeon.keyring (
    namespace text COLLATE "C", day text COLLATE "C", id text COLLATE "C",
    subjects text[] CHECK (array_position(subjects, NULL) IS NULL),
    wrapped_to text NOT NULL, wrapped bytea NOT NULL,
    is_closed boolean NOT NULL DEFAULT false, PRIMARY KEY (namespace, day, id)
);

-- This has one row. New data keys are wrapped to the first of its keys. Without one, nothing is encrypted.
CREATE TABLE arcaeon.public_keys (
    keys text[] NOT NULL, is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only)
);
INSERT INTO arcaeon.public_keys VALUES ('{}');

DO $$
DECLARE
    each_table name;
BEGIN
    FOR each_table IN
        SELECT tablename FROM pg_tables WHERE schemaname = 'arcaeon' AND tablename NOT IN ('locks', 'claims')
    LOOP
        EXECUTE format(
            'CREATE TRIGGER commit_durably BEFORE %s ON arcaeon.%I EXECUTE FUNCTION arcaeon.commit_durably()',
            -- An append waits for the disk by itself, after it has released its lock.
            CASE WHEN each_table IN ('entries', 'content') THEN 'UPDATE OR DELETE'
                ELSE 'INSERT OR UPDATE OR DELETE' END,
            each_table);
    END LOOP;
END $$;
