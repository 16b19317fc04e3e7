"""The work that workers and the `dispatch` command do in the background. Start with duties.py."""
