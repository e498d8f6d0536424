"""Running a network once over images, and the bank that holds its outputs."""
