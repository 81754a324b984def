"""The blocks that targets and drafts are built from. Each sits beside the spec that describes and builds it."""
