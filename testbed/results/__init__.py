"""What a run leaves for its user: the folder, the terminal's summary, tables, the report and exports."""
