"""Readers for the files that hold sound, vibration and motion."""
