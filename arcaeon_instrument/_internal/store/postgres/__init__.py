"""The store in a PostgreSQL database.

- `store` implements the roles of a store, and `connection` talks to the server.
- `writer` appends rows and content, and `reader` reads and searches them.
- `inbox` shares the waiting spans among receivers, and `keyring` has the data keys.
- `schema` creates, migrates and fills the tables, and limits users. The `.sql` files define tables and roles.
"""
