# Only the run folder's own files.
name: none
