"""What is made from the sources and kept: converted weights, AdaLN rows and prompt encodings."""
