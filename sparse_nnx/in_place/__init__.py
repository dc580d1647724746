"""`assert_in_place`: checks that a training step costs what its batch touches."""
