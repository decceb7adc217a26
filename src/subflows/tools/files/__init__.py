"""Reading, searching and changing the files of one folder, within its rules."""
