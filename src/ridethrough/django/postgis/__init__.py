"""The database backend: GeoDjango's own for PostGIS, protected."""
