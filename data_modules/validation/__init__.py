"""Input checks and unit inference, each defined once for arrays, tables and sources."""
