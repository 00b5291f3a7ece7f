# Your own `async def agent(row, llm)` plays each episode. Add its further parameters as +env.<name>.
defaults:
  - _limits
  - _self_
name: agent
function: null  # file.py:name, package.module:name or a registered name
