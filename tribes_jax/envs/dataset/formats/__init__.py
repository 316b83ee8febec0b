"""One reader for each format of a data set. Each yields a row with the number of its line, or its own."""
