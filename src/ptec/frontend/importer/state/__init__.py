"""Which stored tensors last from call to call, and which of them methods share."""
