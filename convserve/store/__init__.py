"""Published models: what they take, what they hold and where they live."""
