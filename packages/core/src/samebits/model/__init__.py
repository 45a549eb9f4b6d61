"""A whole model, with the same bits on every backend. `transformer` is the model itself."""
