"""The wide-area network: routers, the links between them, and routes."""
