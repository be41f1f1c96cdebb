"""Plain functions, through `@record_tool`."""
