"""What a language model carries from token to token, with a module for each kind of layer."""
