"""The parts that targets and drafts are built from."""
