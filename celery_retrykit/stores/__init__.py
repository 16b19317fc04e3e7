"""Where failed and parked jobs are kept. A store holds messages as bytes, and never opens them."""
