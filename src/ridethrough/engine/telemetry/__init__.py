"""Metrics and traces, through the OpenTelemetry API. Imported with the first database, since that is slow."""
