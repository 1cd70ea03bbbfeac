"""An MCP server with one tool, on standard input and output."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {
    "name": "forecast",
    "description": "The forecast.",
    "inputSchema": SCHEMA,
    "annotations": {"readOnlyHint": True},
}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "weather", "version": "1"},
    },
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": [{"type": "text", "text": "The sky is rainy"}]},
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = RESULTS.get(request["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
