"""Makes batches from data frames and files."""
