"""Where a suite's runs are carried out."""
