"""Operators, and the sweep that checks them."""
