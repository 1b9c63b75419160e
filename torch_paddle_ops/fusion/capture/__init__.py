"""Decides whether a trace behaves as its Python code does, and generates its guard."""
