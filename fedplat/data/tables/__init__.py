"""From a table's file to features, in this order.

`read` and `header` make columns of text, and `cells` numbers and words of those. `rows` gives each column its role.
`summaries` adds up clients' statistics, of which `disclosure` says what may leave a site. `loading` joins the steps.
"""
