"""Turning tool calls into ledger rows.

The public classes are in `recorder` and `call`. Everything else here is internal, and a call passes
through it in this order:

1. `events` describes the call as a `Request`, and later its end as an `Outcome`.
2. `dedup` finds out whether another observer has already seen this `Execution`.
3. `core` works out the call's `scope` and its run (`runs`), and applies the policy.
4. `rows` copies and masks the values, and makes the start row and the end row.
5. `writer` hands the rows to the store. It retries failed writes, with threads from `background`.

`notes` links calls across processes, and `artefacts` binds files and URLs to a call.
"""
