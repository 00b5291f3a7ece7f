functions: ${demo:[demo],[]}  # registered names or file.py:name
weights: null  # one for each function; null is 1 for each
