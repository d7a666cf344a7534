"""What happens between scored groups and the batch that the trainer gets: today, the advantages."""
