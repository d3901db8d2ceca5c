"""A fleet of devices on a virtual clock."""
