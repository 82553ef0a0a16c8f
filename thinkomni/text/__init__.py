"""The answer format, with its claims, grammar and draft table."""
