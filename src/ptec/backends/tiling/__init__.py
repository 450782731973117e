"""Working through large tensors in pieces, so that no wide intermediate exists whole."""
