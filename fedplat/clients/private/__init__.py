"""Privacy for each record: DP-SGD at a site, and the site's own accountant."""
