"""Holds the code that the framework suite and the model benchmark share. docs/check.md describes both."""
