"""Where workflows come from: files, saved names and stored definitions. Also dry runs."""
