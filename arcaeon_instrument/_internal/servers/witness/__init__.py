"""The witness server: `state` holds its rules and its database, and `app` serves them over HTTP."""
