"""What people look at: progress, tables, traces and the report."""
