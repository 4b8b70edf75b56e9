"""Connections that a framework owns. It keeps its control flow, and calls our steps from its hooks."""
