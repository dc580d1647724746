"""Times the training step against its peers, each in a process of its own."""
