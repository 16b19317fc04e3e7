"""What operators do and look at. The admin, the commands and users' code all call these."""
