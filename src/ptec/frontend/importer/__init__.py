"""Walking an exported graph, and lowering each call to the IR."""
