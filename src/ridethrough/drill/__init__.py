"""Scenarios that run real clients through real faults, and count the rows afterwards."""
