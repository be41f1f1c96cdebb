"""The store in a PostgreSQL database.

- `store` implements the roles of a store, and `connection` talks to the server.
- `writer` appends rows and content, and `reader` reads and searches them.
- `schema` creates, migrates and fills the tables. The `.sql` files define them and the roles.
"""
