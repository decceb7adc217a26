"""What is made from stored runs: tables, comparisons and recordings."""
