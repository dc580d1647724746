"""Makes batches from data frames."""
