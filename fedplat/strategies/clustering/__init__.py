"""Clusterings divide a cohort into clusters."""
