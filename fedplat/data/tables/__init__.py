"""Users' tables: from a file to cells, to typed columns, to statistics, to features."""
