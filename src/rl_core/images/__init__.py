"""This package holds how images are stored, decoded, and named among a prompt's token ids."""
