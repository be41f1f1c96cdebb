"""Day seals, in RunVouch's format, and their anchors."""
