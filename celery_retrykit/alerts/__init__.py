"""Telling people what is wrong, and that it is over: finding it, keeping track of it, and delivering it."""
