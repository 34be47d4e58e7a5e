"""Starting, watching and speaking to the server that is measured: a process, a container, or someone else's."""
