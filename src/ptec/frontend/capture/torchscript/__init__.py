"""TorchScript as Python again, so that it is exported as any other model is, with its branches and loops."""
