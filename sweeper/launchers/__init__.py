"""Devices to running process groups."""
