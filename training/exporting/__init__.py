"""From a trained network to a bundle that is proved, fast and published."""
