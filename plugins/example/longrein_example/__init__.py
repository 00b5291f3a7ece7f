"""An example of a Longrein plugin. Once it is installed, `python -m framework algo=slic` works."""
