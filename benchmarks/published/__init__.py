"""Published measurements, each rebuilt as a program with its time. See README.md here."""
