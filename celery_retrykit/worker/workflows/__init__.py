"""The patches for chains, chords and maps."""
