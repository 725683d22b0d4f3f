"""Full-size models on many cards: what fits, and what is fastest."""
