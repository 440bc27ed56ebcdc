"""An acceptance's page, tables and files. Imports no torch."""
