"""From one graph to one entry: the cache, the remote, the build and loading. Nothing here tries twice."""
