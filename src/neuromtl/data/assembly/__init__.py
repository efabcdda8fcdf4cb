"""Assembly of a ``Cohort`` from participants and scans, and the transformations of an assembled one."""
