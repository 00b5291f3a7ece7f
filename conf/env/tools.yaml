# The model calls tools until it answers. They run as they are, with no sandbox.
defaults:
  - _limits
  - _self_
name: tools
tools: []  # typed functions, or lists of them, each as file.py:name; TRL's tools
factory: null  # file.py:name of a class whose public methods are tools, or of a dict of them; TRL's environment_factory
mcp: []  # MCP servers, each a URL or a command
max_turns: 16  # calls of the model in an episode; null for no limit
