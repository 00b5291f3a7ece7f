dir: null  # null is runs/<algo>-<hash of the config>
timeout_seconds: 1800  # how long a rank waits for the others in one collective
