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

GRANT USAGE ON SCHEMA arcaeon TO arcaeon_agent, arcaeon_signer, arcaeon_auditor, arcaeon_eraser;
GRANT SELECT ON arcaeon.store, arcaeon.ledgers, arcaeon.entries, arcaeon.checkpoints, arcaeon.shelf_days,
    arcaeon.shelf_openings TO arcaeon_agent, arcaeon_signer, arcaeon_auditor, arcaeon_eraser;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA arcaeon TO arcaeon_agent, arcaeon_signer, arcaeon_eraser;

-- These hold ids and times that join the parts of a call or a run, and no content.
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.shelf_hooks, arcaeon.shelf_pauses, arcaeon.shelf_policies,
    arcaeon.owners TO arcaeon_agent, arcaeon_signer;

GRANT INSERT ON arcaeon.checkpoints TO arcaeon_signer, arcaeon_eraser;
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.shelf_days, arcaeon.shelf_openings, arcaeon.shelf_spool,
    arcaeon.shelf_access, arcaeon.parcels TO arcaeon_signer;

GRANT SELECT ON arcaeon.content, arcaeon.shelf_erasures, arcaeon.shelf_pauses TO arcaeon_auditor, arcaeon_eraser;

GRANT UPDATE (text), DELETE ON arcaeon.content TO arcaeon_eraser;
GRANT SELECT, INSERT, UPDATE, DELETE ON arcaeon.shelf_erasures, arcaeon.parcels TO arcaeon_eraser;
