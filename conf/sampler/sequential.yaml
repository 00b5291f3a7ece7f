# The order of the file.
name: sequential
