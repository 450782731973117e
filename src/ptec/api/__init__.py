"""What `ptec` itself offers."""
