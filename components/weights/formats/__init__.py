"""What bytes mean: headers, names, layouts and stored quantizations."""
