"""What makes a ledger provable to others: its Merkle tree, signed checkpoints, witnesses and day seals."""
