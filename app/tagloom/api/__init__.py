"""The HTTP service. `server.create_app` builds it and `server.run_server` runs it."""
