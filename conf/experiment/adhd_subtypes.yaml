# @package _global_
# Three classes in ADHD-200: controls, and ADHD of the combined and the inattentive kind.
defaults:
  - override /data: adhd200_subtypes
  - override /features: log_views
  - override /model: centralized_ridge

threshold: balanced
