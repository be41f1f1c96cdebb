-- What keeps one agent's user from another's data, and the grants for the new objects.

-- Key-value data and heartbeats ----------------------------------------------------------------------------

-- This lets an agent change or delete only what its own user wrote, or a user that no longer exists. It is a
-- trigger because row-level security is off until a user is limited.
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

-- This removes a value for a user who may write it. Agents are not given DELETE, because that also lets a
-- user lock the whole table.
CREATE FUNCTION arcaeon.remove_value(of_collection text, of_name text) RETURNS void LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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
END $$;

-- Limits ---------------------------------------------------------------------------------------------------
--
-- These policies have no effect until `database limit` switches row-level security on. That is left until it
-- is needed, because it makes `pg_dump` fail for a user who is neither the owner nor exempt from it.

-- This returns the users who have the same limit as this one, or NULL if this one has none.
CREATE FUNCTION arcaeon.peers() RETURNS name[] LANGUAGE sql STABLE
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT array_agg(agent) FROM arcaeon.limits
    WHERE patterns = (SELECT patterns FROM arcaeon.limits WHERE agent = session_user)
$$;

DO $$
DECLARE
    policy CONSTANT text := 'CREATE POLICY limits ON arcaeon.%I USING (%s)';
    -- A subquery is evaluated once for a statement, and not once for each row.
    is_allowed CONSTANT text := ' LIKE ANY ((SELECT arcaeon.allowed_namespaces())::text[])';
    is_unlimited CONSTANT text := '(SELECT arcaeon.peers()) IS NULL';
    is_from_a_peer CONSTANT text := 'writer IS NULL OR writer = ANY ((SELECT arcaeon.peers())::name[])';
    each_table text;
BEGIN
    FOREACH each_table IN ARRAY '{ledgers, entries, checkpoints}'::text[] LOOP
        EXECUTE format(policy, each_table, 'namespace' || is_allowed);
    END LOOP;
    EXECUTE format(policy, 'shelf_policies', 'name' || is_allowed);
    -- An opening names the ledgers of all namespaces.
    EXECUTE format(policy, 'shelf_openings', is_unlimited);
    FOREACH each_table IN ARRAY '{key_values, shelf_hooks, shelf_pauses, owners}'::text[] LOOP
        EXECUTE format(policy, each_table, is_unlimited || ' OR ' || is_from_a_peer);
    END LOOP;
END $$;

-- Grants ---------------------------------------------------------------------------------------------------

REVOKE ALL ON ALL ROUTINES IN SCHEMA arcaeon FROM PUBLIC;
-- Whoever reads a table runs its policy. These two functions tell users only about their own limit.
GRANT EXECUTE ON FUNCTION arcaeon.allowed_namespaces, arcaeon.peers TO PUBLIC;

-- Each new object gets the grants of an old one, so that every role goes on working.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format(
            'GRANT %s ON %s TO %s', privilege_type, new_object, coalesce(quote_ident(rolname), 'PUBLIC'))
        FROM (
            SELECT 'ALL ROUTINES IN SCHEMA arcaeon', proacl FROM pg_proc WHERE oid = 'arcaeon.append'::regproc
            UNION ALL
            SELECT new_tables, relacl FROM (VALUES
                ('arcaeon.key_values', 'arcaeon.shelf_pauses'::regclass),
                ('arcaeon.shelf_day_ends, arcaeon.keyring', 'arcaeon.shelf_erasures'),
                ('arcaeon.public_keys', 'arcaeon.store'),
                ('arcaeon.claims, arcaeon.locks', 'arcaeon.parcels')
            ) AS pairs (new_tables, old_table) JOIN pg_class ON pg_class.oid = old_table
        ) AS old (new_object, grants), aclexplode(grants) LEFT JOIN pg_roles ON pg_roles.oid = grantee
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
