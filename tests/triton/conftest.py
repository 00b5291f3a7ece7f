import os

# These tests need the interpreter and the packages that run.sh gives them.
collect_ignore_glob = [] if os.environ.get("TRITON_INTERPRET") else ["test_*.py"]
