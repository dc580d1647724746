"""`python -m sparse_nnx.check`, and the cases that it shares with the tests."""
