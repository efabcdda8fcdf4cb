# For networks: no more inputs than training subjects.
defaults:
  - tangent_views
  - _self_

span: true
