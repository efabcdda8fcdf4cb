# For networks: no more inputs than training subjects.
defaults:
  - log_views
  - _self_

span: true
