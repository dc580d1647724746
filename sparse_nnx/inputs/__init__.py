"""From the ids that users give to checked batches."""
