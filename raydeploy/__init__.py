"""Outrider on Ray: the Serve application, its HTTP API and the `outrider` command."""
