"""The web console. It parses forms and renders pages; the logic is in `topology.client`.

| Module | Responsibility |
|---|---|
| `access`, `guard` | the access policy, and the middleware that enforces it |
| `sessions`, `peer` | sign-in sessions, and the local uid of a connection |
| `state` | refreshes the status and the dead letter caches in background threads |
| `pages`, `dead_letters` | handlers of read-only pages |
| `actions`, `repair` | handlers of forms that send commands |
| `forms`, `render`, `charts` | request parsing, HTML rendering and SVG geometry |
| `server` | routes, startup and shutdown |
"""
