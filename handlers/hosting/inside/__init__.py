"""What runs in a handler's process. It imports nothing else of convserve, since an archive may bring its own copy."""
