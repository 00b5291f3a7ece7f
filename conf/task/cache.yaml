# List what the cache holds, and remove what no run has opened for a while.
name: cache
prune_days: null  # remove what has been unused for this many days; 0 is all, and null nothing
