"""The Django app: the failure table, parking in the database, admin pages and a command."""
