"""Secure aggregation: the server learns a sum of clients' vectors, and no single one."""
