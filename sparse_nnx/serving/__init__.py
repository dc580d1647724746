"""Scans a whole table a part at a time: to convert it, or to find its best rows."""
