"""The real engine against a model cluster, on a virtual clock."""
