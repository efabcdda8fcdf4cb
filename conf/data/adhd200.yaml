# ADHD-200 (task adhd), downloaded by hand into <data_root>/ADHD200.
name: adhd200
layout: auto     # series (Athena) or matrices; auto takes whichever is there
band_pass: true  # false reads the unfiltered series
