"""Runs each request as a padded row, for models that cannot take a prefix tree."""
