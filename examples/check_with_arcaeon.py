"""A second opinion on a ledger, from the `arcaeon` package: python check_with_arcaeon.py LEDGER"""

import sys

from arcaeon.record.ledger import verify_file

result = verify_file(sys.argv[1], strict=True)
print(f"arcaeon's own verifier: ok={result.ok}, {result.rows} rows")
sys.exit(not result)
