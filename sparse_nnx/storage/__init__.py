"""How rows are laid out in arrays, and which shard holds each."""
