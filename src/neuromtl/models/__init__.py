"""Models, each trained as many fits at once."""
