"""An MCP server on standard input and output, or on the loopback port that it is given."""

import base64
import os
import sys

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("numbers", log_level="ERROR")


@server.tool()
def root(name: int) -> int:
    """A square root."""
    if name < 0:
        raise ToolError("negative")
    return round(name**0.5)


@server.tool()
def pid() -> int:
    """This process."""
    return os.getpid()


@server.tool(structured_output=False)
def show(encoded: str) -> list:
    """The picture with these bytes in base64."""
    return ["Here", Image(data=base64.b64decode(encoded), format="png")]


@server.tool()
def crash() -> None:
    """Ends this process."""
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
