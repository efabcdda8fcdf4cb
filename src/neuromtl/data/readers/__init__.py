"""File readers: one module for each scan or table format (see ``registry``), and the parsing that they share."""
