"""What real machines need that has nothing to do with Flower: addresses, keys, sites and their policy."""
