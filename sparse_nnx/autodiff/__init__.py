"""`grad` and `value_and_grad`, which keep the gradients of tables sparse."""
