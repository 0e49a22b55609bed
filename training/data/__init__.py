"""The training data: gathered, described by a contract, split and augmented."""
