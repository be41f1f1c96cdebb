-- Run this as the database's owner, with the right to create roles. Then grant the roles to your users.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['arcaeon_agent', 'arcaeon_signer', 'arcaeon_auditor', 'arcaeon_eraser'] LOOP
        IF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = name) THEN
            EXECUTE format('CREATE ROLE %I', name);
        END IF;
    END LOOP;
END $$;

-- Every role reads rows, checkpoints and day seals.
GRANT USAGE ON SCHEMA arcaeon TO arcaeon_agent, arcaeon_signer, arcaeon_auditor, arcaeon_eraser;
GRANT SELECT ON arcaeon.store, arcaeon.ledgers, arcaeon.entries, arcaeon.checkpoints, arcaeon.shelf_days,
    arcaeon.shelf_openings TO arcaeon_agent, arcaeon_signer, arcaeon_auditor, arcaeon_eraser;

-- Rows are added only through a function, which checks every row that comes from an agent.
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA arcaeon TO arcaeon_agent, arcaeon_signer, arcaeon_eraser;

-- These hold the ids and times that join the parts of a call or a run, and no content. An agent can change
-- only what its own database user wrote. It has no right on a whole table that would let it lock that table.
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.key_values, arcaeon.shelf_hooks, arcaeon.shelf_pauses,
    arcaeon.shelf_policies, arcaeon.owners TO arcaeon_signer;
REVOKE ALL ON arcaeon.key_values, arcaeon.shelf_hooks, arcaeon.shelf_pauses, arcaeon.shelf_policies,
    arcaeon.owners FROM arcaeon_agent;
GRANT SELECT, INSERT, UPDATE (data) ON arcaeon.key_values, arcaeon.shelf_hooks, arcaeon.shelf_pauses,
    arcaeon.shelf_policies TO arcaeon_agent;
GRANT SELECT, INSERT, UPDATE (seen) ON arcaeon.owners TO arcaeon_agent;

-- The right to add checkpoints is what makes a role an administrator, which may append any row.
GRANT INSERT ON arcaeon.checkpoints TO arcaeon_signer, arcaeon_eraser;
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.shelf_days, arcaeon.shelf_openings, arcaeon.shelf_spool,
    arcaeon.shelf_access TO arcaeon_signer;
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.parcels, arcaeon.claims, arcaeon.locks
    TO arcaeon_signer, arcaeon_eraser;

GRANT SELECT ON arcaeon.content, arcaeon.key_values, arcaeon.shelf_day_ends, arcaeon.shelf_erasures,
    arcaeon.shelf_pauses TO arcaeon_auditor, arcaeon_eraser;

GRANT UPDATE (text), DELETE ON arcaeon.content TO arcaeon_eraser;
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.shelf_day_ends, arcaeon.shelf_erasures TO arcaeon_eraser;

-- The keyring holds only wrapped keys. Writers add theirs through the append.
GRANT SELECT ON arcaeon.public_keys TO arcaeon_agent, arcaeon_signer, arcaeon_auditor, arcaeon_eraser;
GRANT SELECT ON arcaeon.keyring TO arcaeon_auditor, arcaeon_eraser;
GRANT UPDATE (is_closed), DELETE ON arcaeon.keyring TO arcaeon_eraser;
