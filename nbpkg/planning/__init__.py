"""Plans the training of full-size models on many cards: which strategies fit, and which is fastest."""
