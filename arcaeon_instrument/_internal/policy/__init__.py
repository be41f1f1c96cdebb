"""Call policies, which say which principals may call which tools, and with which arguments."""
