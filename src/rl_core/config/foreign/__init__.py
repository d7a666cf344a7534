"""This package translates other tools' spellings into ours, before validation. No other module knows them."""
