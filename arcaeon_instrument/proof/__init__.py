"""What makes a ledger provable: its tree, signed checkpoints of it, and witnesses of those."""
