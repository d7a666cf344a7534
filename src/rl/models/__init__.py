"""This package finds, downloads and describes the models and adapters that the user names."""
