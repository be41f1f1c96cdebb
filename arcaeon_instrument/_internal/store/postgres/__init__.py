"""The store in a PostgreSQL database.

- `store` implements the roles of a store, `connection` talks to the server, and `pool` lends connections.
- `writer` appends rows and content, and `reader` reads and searches them.
- `inbox` shares the waiting spans among receivers, and `limits` keeps a user to some namespaces.
- `schema` creates, migrates and fills the tables. The `.sql` files define them and the roles.
"""
