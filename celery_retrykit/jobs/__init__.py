"""A job's stored life: its row, its time in a parking store, and the dispatcher that sends it on."""
