"""The witness server. It holds fingerprints only."""
