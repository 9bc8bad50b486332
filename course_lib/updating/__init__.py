"""Bringing a newer course into a learner's folder. docs/setup.md says what is kept.

Standard library only, so that start.py can update a clone whose .venv is broken or absent.
"""
