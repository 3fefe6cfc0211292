"""What runs share through files: directories, keys, locks and gates."""
