"""Maps raw keys, such as strings and 64-bit ids, to table rows. See docs/architecture.md."""
