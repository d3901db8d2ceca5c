"""Processes that stay up: a hub with its queue of jobs, and a site with its policy."""
