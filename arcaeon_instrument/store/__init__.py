"""Where rows and content are kept: one small protocol, and the folder behind it."""
