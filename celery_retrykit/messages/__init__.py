"""A job on the wire: its envelope and header, how it is stored, and how it is published."""
