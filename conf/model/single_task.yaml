defaults:
  - shared_bottom
  - _self_

name: single_task
