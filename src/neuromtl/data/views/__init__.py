"""Arrays that are computed once for each subject, from that subject's scan alone."""
