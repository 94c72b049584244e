"""Speed over time: comparing revisions and records, and reporting on them. Nothing here names an op."""
