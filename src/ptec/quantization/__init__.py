"""Making weights narrow, when the user asks for it."""
