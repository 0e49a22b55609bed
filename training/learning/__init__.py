"""How a network comes by its weights: by gradient descent, or as a head on a pretrained body."""
