"""Limiting an agent's database user to some namespaces. The database enforces the limits by itself."""

import re
from collections.abc import Sequence

from arcaeon_instrument._internal.store.postgres.connection import Database
from arcaeon_instrument.errors import InvalidInputError

_PATTERN = re.compile(r"[A-Za-z0-9*][A-Za-z0-9._*-]{0,63}")

# A user can take any role of which it is a member, even one whose rights it does not inherit.
_RIGHTS = """
    SELECT bool_or(own.rolcanlogin), bool_or(
        role.rolbypassrls OR role.rolcreaterole OR has_table_privilege(role.oid, 'arcaeon.content', 'SELECT')
        OR has_table_privilege(role.oid, 'arcaeon.checkpoints', 'INSERT')
    ), bool_or(has_table_privilege(role.oid, 'arcaeon.shelf_pauses', 'UPDATE, DELETE'))
    FROM pg_roles AS own JOIN pg_roles AS role ON pg_has_role(own.oid, role.oid, 'MEMBER')
    WHERE own.rolname = %s
"""
_UNPROTECTED_TABLES = """
    SELECT relname::text FROM pg_class JOIN pg_policy ON polrelid = pg_class.oid
    WHERE relnamespace = 'arcaeon'::regnamespace AND polname = 'limits' AND NOT relrowsecurity
"""
_OTHER_ROLES = """
    SELECT string_agg(rolname, ', ') FROM pg_roles
    WHERE rolname IN ('arcaeon_signer', 'arcaeon_auditor', 'arcaeon_eraser')
"""
_SET = """
    INSERT INTO arcaeon.limits VALUES (%s, %s) ON CONFLICT (agent) DO UPDATE SET patterns = excluded.patterns
"""


class Limits:
    """The limits of one database. Only its owner can use this."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, list[str]]:
        """Return the patterns of each user who is limited."""
        found = self._database.rows("SELECT agent::text, patterns FROM arcaeon.limits ORDER BY 1")
        return {user: [like.replace("%", "*").replace("\\_", "_") for like in likes] for user, likes in found}

    def set(self, user: str, patterns: Sequence[str]) -> None:
        """Let the user append to and read only the namespaces that match. The pattern `*` lifts its limit."""
        for pattern in patterns:
            if not _PATTERN.fullmatch(pattern):
                raise InvalidInputError(
                    f"{pattern!r:.80} is not a namespace, or a pattern such as 'tenant-a*'"
                )
        if "*" in patterns:
            self._database.rows("DELETE FROM arcaeon.limits WHERE agent = %s", user)
            return
        self._require_agent(user)
        self._switch_on_policies()
        likes = {pattern.replace("_", "\\_").replace("*", "%") for pattern in patterns}
        self._database.rows(_SET, user, sorted(likes))

    def _require_agent(self, user: str) -> None:
        """Refuse a user whom a limit would not hold."""
        can_log_in, has_other_rights, can_lock_tables = self._database.rows(_RIGHTS, user)[0]
        if not can_log_in:
            raise InvalidInputError(f"{user!r:.80} is not a database user that can log in")
        if has_other_rights:
            raise InvalidInputError(
                f"{user!r:.80} cannot be limited, because it has more than an agent's rights"
            )
        if can_lock_tables:
            raise InvalidInputError(
                "the role arcaeon_agent still has the rights that release 0.3.1 needed; once no agent runs "
                "that release, apply `database roles` again"
            )

    def _switch_on_policies(self) -> None:
        for (table,) in self._database.rows(_UNPROTECTED_TABLES):
            change = f"SET LOCAL lock_timeout = '2s'; ALTER TABLE arcaeon.{table} ENABLE ROW LEVEL SECURITY"
            # A policy keeps searches from using some indexes, unless another one plainly allows everything.
            if table == "entries" and (roles := self._database.rows(_OTHER_ROLES)[0][0]):
                change += "; DROP POLICY IF EXISTS no_limits ON arcaeon.entries"
                change += f"; CREATE POLICY no_limits ON arcaeon.entries TO {roles} USING (true)"
            self._database.locking(change)
