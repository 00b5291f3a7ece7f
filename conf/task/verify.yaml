# Run the first step in the chosen layout and in the plain way, and fail if loss or gradient differ.
name: verify
