"""`outrider bench`: engine rounds, and streaming load against an OpenAI endpoint."""
